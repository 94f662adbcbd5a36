"""Handing Snakemake's jobs to a background run, and reporting their ends. All retrying is the run's."""

import logging
import os
import re
import shlex
import sys
import time
import uuid
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.settings import ExecMode, SharedFSUsage
from snakemake_interface_executor_plugins.utils import format_cli_arg

from mulligan.api.background_run import BackgroundRun, RunClosedError
from mulligan.api.job_futures import JobOutcome
from mulligan.integrations.snakemake import originals, requests, resuming, settings
from mulligan.integrations.snakemake.requests import Request
from mulligan.ledger.directory import choose_state_directory
from mulligan.model.errors import InputError, MulliganError
from mulligan.model.states import JobState
from mulligan.model.text import printable, public_name

_MAX_RULES_NAMED = 4
_GROWING_RESOURCES = ("mem_mb", "mem_mb_per_cpu", "runtime")
# A rule that is told its size cannot use more, so its job names that fact too, which keeps it from growing in place.
_FACTS_BY_USE = {r"resources\W+mem": "memory_mb", r"resources\W+runtime": "time_s"}


class MulliganExecutor(RealExecutor):  # type: ignore[misc]
    """A MulliganExecutor gives each invocation of Snakemake a run. It continues the last one if that left requests."""

    def __post_init__(self) -> None:
        if not len(self.dag):  # Snakemake has nothing to do, and will not call `shutdown`.
            return
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("mulligan must stay to retry the jobs. Remove --immediate-submit.")
        os.environ.update(self.envvars())  # Attempts inherit these, so no secret has to be stored.
        self._started_at = time.time()
        self._is_leaving = False
        self._requests: dict[Any, Request] = {}  # By Snakemake's job.
        left = list(requests.pending())
        self._left = {claim: request for request, _ in left for claim in _claims(request.outputs, request.targets)}
        try:
            self._settings = settings.read_settings(self.executor_settings and self.executor_settings.settings)
            state = choose_state_directory()
            self._run = BackgroundRun(self._settings, name=resuming.RUN_NAME, state=state, fresh=not left)
        except MulliganError as error:
            raise WorkflowError(str(error)) from None
        resuming.record_lock(self.workflow.persistence)
        self._relay = _Relay(self.logger)
        logging.getLogger("mulligan").addHandler(self._relay)
        pools = ", ".join(f"{pool.name} ({pool.backend})" for pool in self._run.plan.pools.values())
        self.logger.info(f"mulligan's pools: {pools}")
        self._stop_those_that_cannot_be_adopted(left)

    def _stop_those_that_cannot_be_adopted(self, left: list[tuple[Request, float]]) -> None:
        """Stop what an earlier Snakemake left, if its work was or will be done otherwise, or its inputs will change."""
        is_recorded = partial(resuming.is_recorded_since, self.workflow.persistence)
        done = [request for request, time in left if any(is_recorded(output, time) for output in request.outputs)]
        self._discard(done, undo=False)
        ready = {member for job in self.dag.ready_jobs for member in _members(job)}
        needed = list(self.dag.needrun_jobs())
        self._stop(self._left_for(job for job in needed if job not in ready))
        self._discard(self._left_for(job for job in needed if job.is_local))

    def run_jobs(self, jobs: list[Any]) -> None:
        """Submit the jobs that are ready together, once every outdated job that writes their outputs has stopped."""
        outdated = []
        adopted = set()
        for job in jobs:
            self.run_job_pre(job)
            try:
                request = self._request_for(job)
            except InputError as error:
                self._report_error(job, str(error))
                continue
            for earlier in self._left_for(_members(job)):
                if _can_adopt(earlier, request):
                    adopted.add(job)
                    keys = request.keys | {"run": earlier.keys["run"]}
                    request = replace(request, id=earlier.id, name=earlier.name, group=earlier.group, keys=keys)
                    self._forget(earlier)
                else:
                    outdated.append(earlier)
            self._requests[job] = request
        self._discard(outdated)
        with self._run.batch():
            for job in filter(self._requests.__contains__, jobs):
                self.run_job(job, is_adopted=job in adopted)

    def run_job(self, job: Any, is_adopted: bool = False) -> None:
        request = self._requests[job]
        request.save()
        self.report_job_submission(SubmittedJobInfo(job, request.name), register_job=not is_adopted)
        if is_adopted:
            self.logger.info(f"Picking up {request.name}, which an earlier Snakemake submitted.")
        try:
            future = self._run.submit(request.name, request.keys, request.group, again=not is_adopted)
        except InputError as error:
            self._report_error(job, str(error))
        except RunClosedError as error:
            self.workflow.scheduler.executor_error_callback(WorkflowError(str(error)))
        else:
            future.add_done_callback(partial(self._report_end, job, is_adopted))

    def _report_end(self, job: Any, is_adopted: bool, future: Future[JobOutcome]) -> None:
        if self._is_leaving:
            return
        try:
            outcome = future.result()
            if outcome.state is JobState.HELD:  # Snakemake will count it as failed, so it must not be released.
                self._run.cancel(outcome.name)
            if not outcome.succeeded:
                self._report_error(job, outcome.why)
            elif is_adopted and not self._is_still_good(job, outcome):
                self.run_job(job)
            else:
                self.report_job_success(SubmittedJobInfo(job))
        except InputError as error:
            self._submit_ungrouped(job, error)
        except Exception as error:  # The job may be live, so it stays pending and keeps its outputs.
            self.workflow.scheduler.executor_error_callback(WorkflowError(error))

    def _submit_ungrouped(self, job: Any, refusal: InputError) -> None:
        """Submit a job again under a name that is no group's.

        A run lets no job and group share a name, as they would if a rule has gained or lost its wildcards.
        """
        request = self._requests[job]
        if request.name.endswith("/") and not request.group:
            self._report_error(job, str(refusal))
        else:
            self._requests[job] = replace(request, name=f"{request.name}/", group=None)
            self.run_job(job)

    def _is_still_good(self, job: Any, outcome: JobOutcome) -> bool:
        """Return whether a success is what Snakemake asks for, which it may not be if it came before this one began."""
        ended = outcome.last_attempt and outcome.last_attempt.ended
        if (ended or 0) >= self._started_at:
            return True
        request = self._requests[job]
        check = resuming.has_whole_outputs(self.workflow.persistence, job, _members(job), request.name)
        return bool(self.workflow.async_run(check)) and not request.is_forced

    def _report_error(self, job: Any, why: str) -> None:
        self.logger.error(why)  # Snakemake would drop a group's message.
        self.report_job_error(SubmittedJobInfo(job), msg="mulligan gave up, for the reason above.")

    def handle_job_success(self, job: Any) -> None:
        """Close a job's request. Snakemake calls this once it has recorded the result."""
        if request := self._requests.pop(job, None):
            request.close()

    def handle_job_error(self, job: Any) -> None:
        if request := self._requests.pop(job, None):
            originals.restore(request)  # Snakemake removes an `update()` output that the attempt has restored.
            request.close()

    def shutdown(self) -> None:
        self._close(cancel=False)

    def cancel(self) -> None:
        self._close(cancel=True)

    def _close(self, cancel: bool) -> None:
        self._is_leaving = True
        self._run.close(cancel=cancel)
        resuming.LOCK_RECORD.unlink(missing_ok=True)
        logging.getLogger("mulligan").removeHandler(self._relay)

    # What an earlier Snakemake left.

    def _left_for(self, members: Iterable[Any]) -> list[Request]:
        """Return the earlier requests that are for any of these jobs, or that write any of their outputs."""
        claims = (claim for job in members for claim in _claims(job.output, job.get_target_spec()))
        return list({self._left[claim].id: self._left[claim] for claim in claims if claim in self._left}.values())

    def _stop(self, earlier: list[Request]) -> set[str]:
        """Cancel these jobs, wait until none is live, and return the names of those that had succeeded.

        Only a job that has been asked for can be waited for.
        """
        stopping = []
        with self._run.batch():
            for request in {request.name: request for request in earlier}.values():
                with suppress(InputError):  # It no longer fits the settings, so it cannot be live.
                    stopping.append(self._run.submit(request.name, request.keys, request.group))
                    self._run.cancel(request.name)
        return {future.result().name for future in stopping if future.result().succeeded}

    def _discard(self, earlier: list[Request], undo: bool = True) -> None:
        succeeded = self._stop(earlier)
        for request in earlier:
            if undo and request.name not in succeeded:
                originals.restore(request)
            self._forget(request)
            request.close()

    def _forget(self, request: Request) -> None:
        for claim in _claims(request.outputs, request.targets):
            self._left.pop(claim, None)

    # What an attempt runs.

    def _request_for(self, job: Any) -> Request:
        members = _members(job)
        request_id = uuid.uuid4().hex
        resources = dict(job.resources.items())
        memory_mb, time_s = settings.size_of(resources, job.threads)
        name = min(map(_name_of, members))
        group = job.rule.name if "/" in name and not job.is_group() else None
        if job.is_group():
            group = f"group:{'+'.join(sorted(job.rules)[:_MAX_RULES_NAMED])}"  # The id of a pipe's group is random.
            name = f"{group}/{name}"
        return Request(
            id=request_id,
            name=name,
            group=group,
            keys=settings.job_keys(resources, job.threads, self._settings) | self._command_keys(members, request_id),
            version=self.workflow.async_run(resuming.version_of(self.workflow, members)),
            is_forced=any(resuming.is_forced(self.dag, member) for member in members),
            outputs=[str(file) for member in members for file in member.output],
            logs=list(map(os.path.abspath, job.log)),
            targets=[(rule, dict(wildcards)) for rule, wildcards in job.get_target_spec()],
            arguments=self._arguments(job),
            directory=self.workflow.workdir_init,
            memory_mb=memory_mb,
            time_s=time_s,
            amounts=_growing_amounts(members),
            updates=resuming.backups_of(self.workflow.persistence, members),
        )

    def _command_keys(self, members: list[Any], request_id: str) -> dict[str, Any]:
        command = [self.get_python_executable(), "-m", "mulligan.integrations.snakemake.attempt", request_id]
        precommand = self.workflow.spawned_job_args_factory.precommand(self.common_settings)
        code = "\n".join(job.rule.shellcmd or job.rule.run_func_src or "" for job in members)
        facts = [f"{{mulligan.{fact}}}" for use, fact in _FACTS_BY_USE.items() if re.search(use, code)]
        run = f"{precommand} && exec {shlex.join(command)}" if precommand else command
        rule = {"log": f"^{requests.CLOSED}", "cause": "config", "advice": "To run it again, run Snakemake."}
        return {"run": run, "workdir": ".", "env": {"MULLIGAN_RULE_READS": " ".join(facts)}, "rules": [rule]}

    def _arguments(self, job: Any) -> list[str]:
        """Return the arguments for the Snakemake in an attempt. Its own misquote some file names and values."""
        shares_files = SharedFSUsage.INPUT_OUTPUT in self.workflow.storage_settings.shared_fs_usage
        config = self.workflow.config_settings.config_args
        # The attempt of a first rule would remove such a file, which this Snakemake then misses.
        unneeded = self.dag.get_unneeded_temp_files(job) if job.is_group() or not shares_files else ()
        values = {
            "--config": config,
            "--directory": [os.getcwd()] if self.workflow.overwrite_workdir else [],
            "--snakefile": [self.get_snakefile()],
            "--mode": [self.get_exec_mode().item_to_choice()],
            "--allowed-rules": list(job.rules),
            "--local-groupid": [job.jobid] if job.is_group() else [],
            "--cores": [self.cores],
            "--attempt": [job.attempt],
            "--unneeded-temp-files": list(unneeded),
            "--wait-for-files": list(map(os.path.abspath, job.get_wait_for_files())) if shares_files else [],
        }
        general = self.workflow.spawned_job_args_factory.general_args(self.common_settings)
        arguments = shlex.split(general.replace(format_cli_arg("--config", config), ""))
        arguments += [str(word) for flag, words in values.items() if words for word in (flag, *words)]
        return arguments if job.is_group() else [*arguments, "--force-use-threads"]

    @property
    def cores(self) -> int | str:
        cores = self.workflow.resource_settings.cores
        return "all" if cores in (None, sys.maxsize) else int(cores)

    def get_python_executable(self) -> str:
        is_shared = SharedFSUsage.SOFTWARE_DEPLOYMENT in self.workflow.storage_settings.shared_fs_usage
        return sys.executable if is_shared else "python"

    def get_exec_mode(self) -> Any:
        return ExecMode.REMOTE


class _Relay(logging.Handler):
    """A _Relay puts mulligan's warnings, such as those of retries, in Snakemake's output and log."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logging.WARNING)
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.warning(f"mulligan: {record.getMessage()}")


def _members(job: Any) -> list[Any]:
    return list(job.jobs) if job.is_group() else [job]


def _claims(outputs: Iterable[str], targets: Iterable[tuple[str, dict[str, str]]]) -> list[object]:
    """Return what no two live jobs may share: an output, or a rule with its wildcards."""
    return [*map(str, outputs), *((rule, *sorted(wildcards.items())) for rule, wildcards in targets)]


def _name_of(job: Any) -> str:
    """Return `RULE`, or `RULE/VALUE` for a job with one wildcard, or else `RULE/NAME=VALUE,...`."""
    wildcards = sorted(job.wildcards_dict.items())
    values = [value if len(wildcards) == 1 else f"{name}={value}" for name, value in wildcards]
    return public_name(printable(f"{job.rule.name}/{','.join(values)}")) if values else str(job.rule.name)


def _can_adopt(earlier: Request, request: Request) -> bool:
    """Return whether an earlier request is the same work. One that was not forced does not answer one that is."""
    return earlier.version == request.version and (earlier.is_forced or not request.is_forced)


def _growing_amounts(members: list[Any]) -> dict[str, dict[str, int]]:
    """Return each rule's memory and time. If a group has several jobs of a rule, the largest stands for them all."""
    amounts: dict[str, dict[str, int]] = {}
    for job in members:
        of_rule = amounts.setdefault(job.rule.name, {})
        for name in _GROWING_RESOURCES:
            if isinstance(amount := job.resources.get(name), int):
                of_rule[name] = max(amount, of_rule.get(name, 0))
    return amounts
