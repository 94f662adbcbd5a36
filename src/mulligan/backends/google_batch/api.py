"""Google's services, through its SDK. Each call is tried once, under a time limit, and may raise ApiError."""

import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import google.auth
from google.api_core.exceptions import GoogleAPICallError, from_http_response
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, RefreshError
from google.auth.transport.requests import AuthorizedSession
from google.cloud import batch_v1
from google.cloud.batch_v1.services.batch_service.transports import BatchServiceRestTransport as RestTransport
from google.protobuf.json_format import ParseError  # type: ignore[import-untyped, unused-ignore]

from mulligan.backends.google_batch.reports import WAITING, Event, Report
from mulligan.model.errors import MulliganError

_TIMEOUT = 30.0
_PAGE = 500
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_TOKEN = re.compile(r"(?:ya29\.|eyJ|Bearer )[-\w.~+/=]+")
_LOG_IN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a key's file."
_JOB_STATES, _TASK_STATES = batch_v1.JobStatus.State, batch_v1.TaskStatus.State


class ApiError(Exception):
    """Its text is safe to show. Without a status, the service itself did not answer."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether asking again would get the same answer."""
        is_throttled = self.status == 403 and re.search(r"(?i)quota exceeded|rate limit", str(self))
        return self.status in (400, 403, 404, 413) and not is_throttled

    @property
    def is_in_doubt(self) -> bool:
        """Whether the request may have been carried out, or may yet be."""
        return self.status is None or self.status in (408, 409, 499) or self.status >= 500


class Api:
    def __init__(self) -> None:
        self.last_answer = time.monotonic()
        logging.getLogger("google.auth").addHandler(logging.NullHandler())
        self._log_in()

    def create(self, request: Mapping[str, Any]) -> None:
        """Does nothing if the job exists."""
        message = batch_v1.CreateJobRequest.from_json(json.dumps(request))
        with self._asking(tolerating="ALREADY_EXISTS"):
            self._batch.create_job(message, retry=None, timeout=_TIMEOUT)

    def cancel(self, name: str) -> None:
        with self._asking(tolerating="NOT_FOUND"):
            self._batch.cancel_job(name=name, retry=None, timeout=_TIMEOUT)

    def live_jobs(self, parent: str, label: str, value: str) -> dict[str, Report]:
        """By id. Ended jobs are left out, since Batch keeps them for weeks."""
        states = " OR ".join(f'status.state="{state}"' for state in (*WAITING, "RUNNING"))
        wanted = f'labels."{label}" = "{value}" AND ({states})'
        with self._asking():
            request = batch_v1.ListJobsRequest(parent=parent, filter=wanted, page_size=_PAGE)
            jobs = self._batch.list_jobs(request, retry=None, timeout=_TIMEOUT)
            return {job.name.rpartition("/")[2]: _report(job, _JOB_STATES) for job in jobs}

    def job(self, name: str) -> Report | None:
        with self._asking(tolerating="NOT_FOUND"):
            return _report(self._batch.get_job(name=name, retry=None, timeout=_TIMEOUT), _JOB_STATES)
        return None

    def task(self, job: str) -> Report | None:
        with self._asking(tolerating="NOT_FOUND"):
            task = self._batch.get_task(name=f"{job}/taskGroups/group0/tasks/0", retry=None, timeout=_TIMEOUT)
            return _report(task, _TASK_STATES)
        return None

    def log_entries(self, query: Mapping[str, Any]) -> dict[str, Any]:
        """One page. This one call is not worth a second SDK."""
        endpoint = _endpoint("logging") or "https://logging.googleapis.com"
        with self._asking():
            response = self._session.request("POST", f"{endpoint}/v2/entries:list", json=query, timeout=_TIMEOUT)
            if not response.ok:
                raise from_http_response(response)  # type: ignore[no-untyped-call]
            return dict(response.json())

    def close(self) -> None:
        self._session.close()
        self._batch.transport.close()  # type: ignore[no-untyped-call]

    def _log_in(self) -> None:
        try:
            credentials, self.default_project = google.auth.default(scopes=[_SCOPE])
        except (DefaultCredentialsError, ValueError, AttributeError, OSError):  # Their texts may quote the file.
            raise MulliganError(f"There are no usable credentials for Google Cloud. {_LOG_IN}") from None
        host = _endpoint("batch") or "batch.googleapis.com"
        self._batch = batch_v1.BatchServiceClient(transport=RestTransport(host=host, credentials=credentials))
        self._session: Any = AuthorizedSession(credentials)  # type: ignore[no-untyped-call]

    @contextmanager
    def _asking(self, tolerating: str | None = None) -> Iterator[None]:
        try:
            yield
        except GoogleAPICallError as error:
            if (name := _name_of(error)) is None:
                raise ApiError(_said(error)) from None
            if name != tolerating:
                raise ApiError(_said(error), error.code) from None
        except RefreshError:
            self.close()
            self._log_in()  # So that logging in again takes effect.
            raise ApiError(f"its credentials could not be renewed. {_LOG_IN.removesuffix('.')}") from None
        except (OSError, GoogleAuthError, ValueError, ParseError) as error:
            raise ApiError(f"no usable answer: {type(error).__name__}") from None
        self.last_answer = time.monotonic()


def _name_of(error: GoogleAPICallError) -> str | None:
    """None if it is not the service's own answer. A proxy's 404 does not mean that a job is gone."""
    try:
        return str(error.response.json()["error"]["status"])
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _said(error: GoogleAPICallError) -> str:
    """A proxy's page of error may quote the request's token."""
    text = _TOKEN.sub("...", re.sub(r"^[A-Z]+ https?://\S+ ", "", str(error.message)))
    return " ".join([str(int(error.code or 0)), *text.split()])[:500].removesuffix(".")


def _endpoint(service: str) -> str | None:
    """gcloud's own way to name a private endpoint."""
    return os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{service.upper()}", "").rstrip("/") or None


def _report(message: Any, states: Any) -> Report:
    raw = type(message).pb(message)  # The wrapper is slow, and warns of states that it does not know.
    events = (
        Event(
            event.event_time.ToMicroseconds() / 1e6,
            event.description,
            _name(event.task_state, _TASK_STATES),
            event.task_execution.exit_code,
        )
        for event in raw.status.status_events
    )
    return Report(_name(raw.status.state, states), tuple(events), getattr(raw, "uid", ""))


def _name(number: int, states: Any) -> str:
    return next((state.name for state in states if state == number), "UNKNOWN")
