"""Adding submitit's calls to a background run, which goes on in another process if the program exits first."""

import json
import os
import re
import secrets
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from submitit.core.core import Job
from submitit.core.utils import DelayedSubmission, JobPaths

from mulligan.api.background_run import BackgroundRun
from mulligan.api.executor.pickling import name_of
from mulligan.engine.variables import InheritedVariables
from mulligan.integrations.submitit import jobs, parameters
from mulligan.integrations.submitit.worker import is_checkpointable
from mulligan.model.errors import InputError
from mulligan.model.resources import GIB
from mulligan.private_files import open_privately

_ID_START = 10**11  # Twelve digits: jobs that share a folder must never share an id, and none may look like Slurm's.
_OWN_DEPENDENCY = r"after(ok|any)((?::\d{12}(?:_\d+)?)+)"


class Submitter:
    """A Submitter holds the runs of one executor. It opens another when a parameter of the whole run changes."""

    def __init__(self, folder: Path, max_num_timeout: int, max_pickle_size_gb: float, python: str | None) -> None:
        self._folder = folder
        self._max_num_timeout = max_num_timeout
        self._max_pickle_size_gb = max_pickle_size_gb
        self._python = python
        self._lock = threading.Lock()  # Threads that submit at once must share one run.
        self._runs: dict[str, BackgroundRun] = {}
        self._variables: dict[BackgroundRun, InheritedVariables] = {}
        self._names: dict[str, str] = {}  # Each job's name in its run, by its id.

    def submit(self, calls: Sequence[DelayedSubmission], given: Mapping[str, Any]) -> list[Job[Any]]:
        """Submit calls together, so that Slurm gets them as an array."""
        slurm = parameters.in_slurms_terms(given)
        with self._lock:
            run = self._run_for(given.get("settings"), slurm.get("array_parallelism"))
        dependencies = self._pop_dependencies(slurm)
        keys = parameters.job_keys(slurm, run.usual_spec(), self._folder, self._python) | dependencies
        if os.getcwd() != run.plan.directory:
            keys["workdir"] = os.getcwd()
        number = str(_ID_START + secrets.randbelow(9 * _ID_START))
        keys["env"] |= self._save_variables(run, number)
        ids = [number] if len(calls) == 1 else [f"{number}_{index}" for index in range(len(calls))]
        for job_id, call in zip(ids, calls, strict=True):
            self._save(job_id, call, slurm, len(calls))
        with run.batch():
            for job_id, call in zip(ids, calls, strict=True):
                label = name_of(call.function)
                self._names[job_id] = f"{label}/{job_id}"
                own = {"env": keys["env"] | _id_variables(job_id)}
                if is_checkpointable(call.function):
                    own |= parameters.warning_keys(slurm)
                jobs.submit(run, self._folder, job_id, self._names[job_id], keys | own, run.open_group(label))
        run.flush()  # As after sbatch, the jobs now outlive this program.
        tasks = range(parameters.count_tasks(slurm))
        return [jobs.MulliganJob(self._folder, job_id, tasks) for job_id in ids]

    def close(self) -> None:
        """Let the runs end once their jobs have."""
        for run in self._runs.values():
            run.close(wait=False)

    def _run_for(self, settings: Any, max_running: int | None) -> BackgroundRun:
        key = json.dumps([settings, max_running], default=str)
        if key not in self._runs or self._runs[key].ended.done():
            run = BackgroundRun(parameters.run_settings(settings), label="submitit", max_running=max_running)
            threading._register_atexit(_hand_over, run, os.getpid())  # type: ignore[attr-defined]
            self._runs[key] = run
            self._variables[run] = InheritedVariables(run.usual_spec())
        return self._runs[key]

    def _save(self, job_id: str, call: DelayedSubmission, slurm: Mapping[str, Any], count: int) -> None:
        paths = JobPaths(self._folder, job_id)
        paths.folder.mkdir(parents=True, exist_ok=True)
        call.set_timeout(slurm.get("time", 0), self._max_num_timeout)
        call.dump(paths.submitted_pickle)
        if count == 1 and paths.submitted_pickle.stat().st_size > self._max_pickle_size_gb * GIB:
            paths.submitted_pickle.unlink()
            raise InputError(f"The call's pickle is over max_pickle_size_gb, {self._max_pickle_size_gb}. Raise that.")

    def _save_variables(self, run: BackgroundRun, number: str) -> dict[str, str]:
        """Save the program's changes to its environment, and return a variable that says where. They may be secret."""
        changes = self._variables[run].changes()
        changes = {name: value for name, value in changes.items() if not name.startswith("SUBMITIT_")}
        if not changes:
            return {}
        path = os.path.join(run.directory, f"variables.{number}")
        with open(path, "w", opener=open_privately) as file:
            json.dump(changes, file)
        return {"SUBMITIT_VARIABLES": path}

    def _pop_dependencies(self, slurm: dict[str, Any]) -> dict[str, Any]:
        """Turn a `dependency` on jobs of this executor into keys, since Slurm does not know them by those ids."""
        extra = slurm["additional_parameters"] = dict(slurm.get("additional_parameters", {}))
        owner = extra if "dependency" in extra else slurm
        text = str(owner.get("dependency", ""))
        if not re.search(r"\d{12}", text):
            return {}
        keys: dict[str, list[str]] = {}
        for part in owner.pop("dependency").split(","):
            match = re.fullmatch(_OWN_DEPENDENCY, part)
            for wanted in match[2].split(":")[1:] if match else [""]:
                names = [name for job_id, name in self._names.items() if wanted in (job_id, job_id.partition("_")[0])]
                if not (match and names):
                    raise InputError(f'The dependency "{text}" must be afterok or afterany, on jobs of this executor.')
                keys.setdefault("needs" if match[1] == "ok" else "after_any", []).extend(names)
        return keys


def _id_variables(job_id: str) -> dict[str, str]:
    array_id, _, index = job_id.partition("_")
    return {
        "SUBMITIT_JOB_ID": job_id,
        "SUBMITIT_ARRAY_JOB_ID": array_id if index else "",
        "SUBMITIT_ARRAY_TASK_ID": index,
    }


def _hand_over(run: BackgroundRun, pid: int) -> None:
    """At the program's exit, leave the unfinished jobs to a controller in the background, which goes on retrying."""
    if os.getpid() == pid and run.leave():
        jobs.start_controller(run.state_directory, run.id)
