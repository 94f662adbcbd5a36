"""Letting the same command go on after Snakemake was killed, without running a job twice or trusting an outdated one.

Snakemake stops at a stale lock or an incomplete output before it makes an executor, and its interface has no earlier
hook. So one method of its DAG is wrapped.
"""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from snakemake.dag import DAG
from snakemake.io import is_flagged

from mulligan.engine.digests import digest
from mulligan.integrations.snakemake import requests
from mulligan.ledger.directory import choose_state_directory
from mulligan.ledger.lease import is_driven
from mulligan.ledger.ledger import Ledger

RUN_NAME = "snakemake"
LOCK_RECORD = requests.DIRECTORY / "lock"
_LOCKS = "locks"


@cache
def install() -> None:
    """Have Snakemake ask again for every job that an earlier one left pending, and not stop at what those left."""
    check_incomplete = DAG.check_incomplete

    async def resume(dag: Any) -> None:
        executor = getattr(dag.workflow.executor_plugin, "name", None)
        if executor == "mulligan":
            _remove_stale_lock(dag.workflow.persistence)
        outputs = _unrecorded_outputs(dag.workflow.persistence) if executor in ("mulligan", "dryrun") else set()
        dag.forcefiles.update(outputs)
        if not (outputs and outputs.issuperset(await dag.incomplete_files())):
            await check_incomplete(dag)

    DAG.check_incomplete = resume


def _unrecorded_outputs(persistence: Any) -> set[str]:
    """Return the outputs of the pending requests, unless Snakemake has since recorded them, as after `--touch`.

    Even a finished one is asked for again. Snakemake would otherwise take it as current, whatever rule had made it.
    """
    return {
        output
        for request, asked_at in requests.pending()
        for output in request.outputs
        if not is_recorded_since(persistence, output, asked_at)
    }


def is_recorded_since(persistence: Any, output: str, time: float) -> bool:
    record = persistence._read_record(output)
    return bool(record and (record.endtime or 0) > time)


def backups_of(persistence: Any, members: list[Any]) -> dict[str, str]:
    """Return each `update()` output of these jobs, with the path of Snakemake's backup of it."""
    updated = (file for job in members for file in job.output if is_flagged(file, "update") and not file.is_storage)
    return {str(file): str(persistence._get_backup_path(Path(file))) for file in updated}


def record_lock(persistence: Any) -> None:
    """Note that Snakemake's present lock belongs to this run, and so is stale once that has no controller."""
    requests.DIRECTORY.mkdir(parents=True, exist_ok=True)
    LOCK_RECORD.write_text(_describe_lock(persistence))


def _describe_lock(persistence: Any) -> str:
    taken_at = [path.stat().st_mtime_ns for path in persistence.path.glob(f"{_LOCKS}/*")]
    return str(digest(sorted(persistence._read_locks()), sorted(taken_at)))


def _remove_stale_lock(persistence: Any) -> None:
    is_ours = LOCK_RECORD.exists() and LOCK_RECORD.read_text() == _describe_lock(persistence)
    if is_ours and Ledger.exists_in(choose_state_directory()):
        with Ledger(choose_state_directory()) as ledger:
            if not any(is_driven(ledger.store_of(run), run) for run in ledger.runs(RUN_NAME)):
                persistence.cleanup_locks()
                (persistence.path / _LOCKS).mkdir(exist_ok=True)  # Snakemake makes it only as it starts.


async def version_of(workflow: Any, members: list[Any]) -> int:
    """Digest what these jobs' results depend on: their code, its values, their software, and their inputs' times."""
    persistence = workflow.persistence
    made_here = {output for job in members for output in job.output}
    parts = []
    for job in members:
        rule = job.rule
        code = persistence._code(rule) or ""
        parts.append(repr((rule.name, sorted(job.wildcards_dict.items()), rule.wrapper, code, _values_of(job, code))))
        parts.append(repr((persistence._params(job), persistence._software_stack_hash(job))))
        parts.append(repr([str(file) for file in [*persistence._input(job), *job.output]]))
        for file in job.input:
            is_ignored = file in made_here or file.is_ancient or is_flagged(file, "sourcecache_entry")
            if not is_ignored and await file.exists():
                parts.append(f"{file} {(await file.mtime()).local_or_storage(follow_symlinks=True)}")
        if script := rule.script or rule.notebook:
            with suppress(OSError):  # A script at a URL has no time.
                parts.append(str(os.path.getmtime(job._path_to_source_file(script).get_path_or_uri(secret_free=True))))
    cache_path = str(workflow.sourcecache.runtime_cache_path)  # Each invocation has another.
    return digest(sorted(part.replace(cache_path, "") for part in parts))


def _values_of(job: Any, code: str) -> str:
    """Describe a job's params, and the Snakefile's variables that its code names. Any Python code may read `config`.

    Snakemake's own record leaves out the variables, the order of the params, and those that are derived or are paths.
    """
    names = re.findall(r"\{(\w+)", code) if job.rule.shellcmd else ["config", *re.findall(r"\w+", code)]
    variables = getattr(job.rule.run_func, "__globals__", {}) | {"workflow": None}  # That holds every flag.
    values = [*job.params, list(job.params.keys()), *(variables.get(name) for name in names)]
    ordered = [sorted(value, key=repr) if isinstance(value, set) else value for value in values]
    return re.sub(r" at 0x\w+", "", repr(ordered))  # An address differs in each invocation.


def is_forced(dag: Any, job: Any) -> bool:
    """Return whether the command line forces a job to run, as `--forcerun` does."""
    settings = dag.workflow.dag_settings
    files = [*settings.forcerun, *(dag.targetfiles if settings.forcetargets else ())]
    forced_paths = {os.path.abspath(file) for file in files}
    return job.rule in dag.forcerules or any(os.path.abspath(output) in forced_paths for output in job.output)


async def has_whole_outputs(persistence: Any, job: Any, members: list[Any], name: str) -> bool:
    """Return whether a job's outputs are all there, and nothing but the job of this name has marked them as begun."""
    exist = [await output.exists() for output in job.output]
    unclaimed = [member for member in members if name not in persistence.external_jobids(member)]
    incomplete = [await persistence.incomplete(member) for member in unclaimed]
    return all(exist) and not any(incomplete)
