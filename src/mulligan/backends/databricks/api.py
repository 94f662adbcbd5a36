"""One workspace, through the SDK's client, which finds and refreshes the credentials.

Answers are read as JSON, since the SDK's own classes lose every state and code that they do not know.
"""

import configparser
import logging
import os
import re
import sys
import time
from base64 import b64encode
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from databricks.sdk.clock import RealClock
from databricks.sdk.config import Config
from databricks.sdk.core import ApiClient
from databricks.sdk.errors import platform
from databricks.sdk.errors.base import DatabricksError
from msgspec import Struct
from msgspec.structs import replace

from mulligan.backends.databricks.errors import ApiError, CredentialsError, MissingError, OutageError, RefusedError
from mulligan.backends.databricks.objects import Cluster, Output, Run, RunPage

T = TypeVar("T")

_RUNS = "/api/2.2/jobs/runs"
_TIMEOUT = 20
_PAGE = 25
_SHORTEST_SECRET = 8
_LONGEST_MESSAGE = 400
_ABOUT_CREDENTIALS = re.compile(r"(?i)access token|token (is |has )?expired|expired token|credential was not sent")
_ABOUT_A_RATE = re.compile(r"(?i)rate limit|try again later")
_SDK_REMARKS = re.compile(r"(?s)(\. (Config|Env): |This is likely a bug in).*")

# Its warnings would reach the terminal unredacted, and repeat what is reported anyway.
logging.getLogger("databricks.sdk").addHandler(logging.NullHandler())


class _User(Struct, rename="camel"):
    user_name: str


class _Events(Struct):
    events: tuple[object, ...] = ()


class _WouldRetryError(Exception):
    pass


class _NoWaiting(RealClock):
    """The SDK sleeps before it repeats a request. Stopping it there leaves all repeating to the caller."""

    def sleep(self, seconds: float) -> None:
        raise _WouldRetryError from sys.exception()


class Workspace:
    def __init__(self, profile: str | None) -> None:
        self.profile = profile
        self.last_answer: float | None = None  # Of those that show the credentials to be good.
        self._connection: tuple[Config, ApiClient] | None = None
        self._secrets: set[str] = set()
        self._uploaded: set[str] = set()

    @property
    def host(self) -> str:
        return re.sub("//[^/]*@", "//", self._connect()[0].host or "")

    @cached_property
    def user(self) -> str:
        return self._call(_User, "GET", "/api/2.0/preview/scim/v2/Me").user_name

    def upload(self, folder: str, name: str, content: bytes) -> None:
        if (path := f"{folder}/{name}") not in self._uploaded:
            self._call(object, "POST", "/api/2.0/workspace/mkdirs", path=folder)
            file = {"path": path, "content": b64encode(content).decode(), "format": "AUTO", "overwrite": True}
            self._call(object, "POST", "/api/2.0/workspace/import", **file)
            self._uploaded.add(path)

    def submit(self, request: dict[str, Any]) -> int:
        return self._call(Run, "POST", f"{_RUNS}/submit", **request).run_id

    def cancel(self, run_id: int) -> None:
        self._call(object, "POST", f"{_RUNS}/cancel", run_id=run_id)

    def run(self, run_id: int) -> Run:
        run = self._call(Run, "GET", f"{_RUNS}/get", run_id=run_id)
        while run.next_page_token:
            page = self._call(Run, "GET", f"{_RUNS}/get", run_id=run_id, page_token=run.next_page_token)
            run = replace(run, tasks=run.tasks + page.tasks, next_page_token=page.next_page_token)
        return run

    def pages(self, **filters: Any) -> Iterator[tuple[Run, ...]]:
        """One-time runs, newest first."""
        query = {"run_type": "SUBMIT_RUN", "expand_tasks": True, "limit": _PAGE, **filters}
        while True:
            page = self._call(RunPage, "GET", f"{_RUNS}/list", **query)
            yield page.runs
            if not page.next_page_token:
                return
            query["page_token"] = page.next_page_token

    def output(self, task_run_id: int) -> Output:
        return self._call(Output, "GET", f"{_RUNS}/get-output", run_id=task_run_id)

    def cluster(self, cluster_id: str) -> Cluster:
        return self._call(Cluster, "GET", "/api/2.1/clusters/get", cluster_id=cluster_id)

    def has_event(self, kind: str, cluster_id: str, since: int, until: int) -> bool:
        query = {"cluster_id": cluster_id, "event_types": [kind], "start_time": since, "end_time": until}
        return bool(self._call(_Events, "POST", "/api/2.1/clusters/events", **query).events)

    def _call(self, kind: type[T], method: str, endpoint: str, /, **fields: Any) -> T:
        try:
            answer = self._request(method, endpoint, fields)
        except CredentialsError:
            self._connection = None  # So that a renewed profile is read.
            raise
        self.last_answer = time.monotonic()
        try:
            return msgspec.convert(self._cleaned(answer), kind, strict=False)
        except msgspec.ValidationError as error:
            raise OutageError(f"its answer cannot be read: {error}") from None

    def _request(self, method: str, endpoint: str, fields: dict[str, Any]) -> Any:
        config, client = self._connect()
        headers = {"Accept": "application/json"}
        headers |= {"X-Databricks-Workspace-Id": config.workspace_id} if config.workspace_id else {}
        query, body = (fields, None) if method == "GET" else (None, fields)
        self._log_in(config)
        try:
            return client.do(method, endpoint, query=query, body=body, headers=headers)
        except (_WouldRetryError, OSError, ValueError) as error:
            raise self._failure(error, endpoint) from None

    def _log_in(self, config: Config) -> None:
        try:
            values = list(config.authenticate().values())
        except Exception as error:  # Each way of logging in has its own.
            raise self._login_failure(error) from None
        self._remember(*(value.rpartition(" ")[2] for value in values))
        if not all(value.isascii() and value.isprintable() for value in values):
            raise CredentialsError("the token holds a line break or another stray character")

    def _connect(self) -> tuple[Config, ApiClient]:
        if self._connection is None:
            sensitive = [attribute for attribute in Config.attributes() if attribute.sensitive]
            self._remember(*(os.environ.get(attribute.env or "") for attribute in sensitive))
            config = self._config()
            self._remember(*(getattr(config, attribute.name) for attribute in sensitive))
            self._connection = config, ApiClient(config)
        return self._connection

    def _config(self) -> Config:
        limits: dict[str, Any] = {"http_timeout_seconds": _TIMEOUT, "retry_timeout_seconds": 1, "clock": _NoWaiting()}
        try:
            return Config(profile=self.profile, **limits)
        except configparser.Error:  # Its message quotes the line.
            raise CredentialsError("the Databricks profile file is not valid INI") from None
        except Exception as error:
            raise self._login_failure(error) from None

    def _login_failure(self, error: BaseException) -> ApiError:
        text = self._message(error)
        if "cannot configure default credentials" in text:
            return CredentialsError("no credentials were found")
        if "Invalid URL 'None'" in text:  # The SDK carries on after failing to ask the workspace where to log in.
            return OutageError("the workspace did not say where to log in")
        is_outage = any(isinstance(cause, OSError) and not isinstance(cause, ValueError) for cause in _causes(error))
        return OutageError(text) if is_outage else CredentialsError(text)

    def _failure(self, error: BaseException, endpoint: str) -> ApiError:
        if isinstance(error, _WouldRetryError) and error.__cause__:
            retry_after = getattr(error.__cause__, "retry_after_secs", None)
            return OutageError(f"{self.host}: {self._message(error.__cause__)}", retry_after)
        text, is_denied = self._message(error), isinstance(error, platform.PermissionDenied)
        if isinstance(error, platform.Unauthenticated) or (is_denied and _ABOUT_CREDENTIALS.search(text)):
            return CredentialsError(text)
        if is_denied:
            return CredentialsError(text) if endpoint == f"{_RUNS}/list" else self._denial(text)
        if isinstance(error, platform.ResourceDoesNotExist):  # A gateway's 404 does not mean that a run is gone.
            return MissingError(text)
        is_refused = isinstance(error, platform.BadRequest | platform.NotFound | platform.ResourceAlreadyExists)
        return RefusedError(text) if is_refused and not _ABOUT_A_RATE.search(text) else OutageError(text)

    def _denial(self, text: str) -> ApiError:
        """A bad token and a missing permission can both be a 403. Anyone who is let in may list runs."""
        next(self.pages(limit=1))
        return RefusedError(text)

    def _message(self, error: BaseException) -> str:
        if not isinstance(error, DatabricksError):  # The socket's own error is the shortest.
            error = [error, *(cause for cause in _causes(error) if isinstance(cause, OSError))][-1]
        text = self._cleaned(_SDK_REMARKS.sub("", getattr(error, "strerror", None) or str(error)))
        return " ".join(text.split())[:_LONGEST_MESSAGE].rstrip(".") or type(error).__name__

    def _remember(self, *secrets: str | None) -> None:
        self._secrets.update(secret.strip() for secret in secrets if secret and len(secret) >= _SHORTEST_SECRET)

    def _cleaned(self, value: Any) -> Any:
        """Without nulls, and without credentials: a proxy may echo one, and a job may print one."""
        if isinstance(value, dict):
            return {key: self._cleaned(item) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return list(map(self._cleaned, value))
        if isinstance(value, str):
            value = value.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.
            for secret in filter(None, self._secrets):
                value = value.replace(secret, "***")
        return value


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
