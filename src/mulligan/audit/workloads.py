"""Grouping attempts into workloads, and linking a failed attempt to the one that tried the same work again."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache
from heapq import heappop, heappush

from mulligan.backends.slurm.batches import Batch, find_batch
from mulligan.backends.slurm.history import PastAttempt
from mulligan.model.text import mask
from mulligan.sbatch.wrapper import WRAPPER_DIRECTORY

# The attempts at one piece of work, in order: a job, its requeues and its resubmissions. Only the last can succeed.
Series = list[PastAttempt]

_MIN_NAMES_TO_MERGE = 3  # Two names, such as pass1 and pass2, are more often two programs.
# What engines and loops put into a name: a UUID, a hash, a sample in brackets, or a number.
_VARYING = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![a-z])[0-9a-f]{8,}(?![a-z])|\(.*\)|\d+")
_BATCH_SUFFIX = re.compile(r"(?s)(.*)\.([0-9a-f]{12})")
_WRAPPED_WORDS = re.compile(r" --wrap[= ]\s*((?:\S+\s*){1,4})")
_SCRIPT_NAME = re.compile(r"[\w./-]+\.(?:py|sh|R|r|jl|pl|m|rb|js)\b")
# The options that people change when they submit the same work again.
_PLACEMENT_OPTIONS = re.compile(
    r" (?:--(?:mem|mem-per-cpu|time|partition|qos|cpus-per-task|dependency|exclude|nodelist|array|begin|nice)[= ]"
    r"|-[tpqcdxwab] ?)\S*| --(?:parsable|hold|wait|requeue|no-requeue)\b"
)


def group_workloads(attempts: Sequence[PastAttempt]) -> list[tuple[str, list[PastAttempt]]]:
    """Return each workload's name, with its secrets masked, and its attempts in their order. Each has one user.

    Names that differ only in their numbers are one workload, which has a * in place of those.
    """
    tables = {_table_of(attempt) for attempt in attempts if "_" in attempt.id}
    names = [(attempt.user, _plain_name(attempt, tables)) for attempt in attempts]
    alike = defaultdict(list)
    for user, name in dict.fromkeys(names):
        alike[user, _VARYING.sub("*", name)].append(name)
    workloads: list[tuple[str, list[PastAttempt]]] = []
    attempts_by_name = {}
    environment = dict(os.environ)
    for (user, _), members in alike.items():
        is_merged = len(members) >= _MIN_NAMES_TO_MERGE
        for position, name in enumerate(members):
            if not (is_merged and position):
                masked = mask(name, environment)  # Without its numbers, a secret would no longer be recognised.
                workloads.append((_VARYING.sub("*", masked) if is_merged else masked, []))
            attempts_by_name[user, name] = workloads[-1][1]
    for key, attempt in zip(names, attempts, strict=True):
        attempts_by_name[key].append(attempt)
    return workloads


def link_attempts(attempts: Sequence[PastAttempt]) -> list[Series]:
    """Divide a workload's attempts, which are in order of submission, into series.

    An attempt follows a failed one that has its id, or else one that did the same work and had ended by then.
    """
    if not any(attempt.failed for attempt in attempts):
        return [[attempt] for attempt in attempts]
    last_attempts = {attempt.raw_id: attempt for attempt in attempts}
    all_series: list[Series] = []
    requeued: dict[str, int] = {}  # This and the next hold positions in `all_series`.
    abandoned: defaultdict[Hashable, list[tuple[int, int]]] = defaultdict(list)  # Heaps, by the time of the end.
    for attempt in attempts:
        candidates = abandoned.get(_work_of(attempt))
        if attempt.raw_id in requeued:
            position = requeued.pop(attempt.raw_id)
        elif candidates and candidates[0][0] <= attempt.submitted:
            _, position = heappop(candidates)
        else:
            position = len(all_series)
            all_series.append([])
        all_series[position].append(attempt)
        if attempt.succeeded:
            continue
        if attempt is not last_attempts[attempt.raw_id]:
            requeued[attempt.raw_id] = position
        elif attempt.ended and any(earlier.failed for earlier in all_series[position][-2:]):
            heappush(abandoned[_work_of(attempt)], (attempt.ended, position))
    return all_series


def batch_of(attempt: PastAttempt) -> Batch | None:
    """Return the batch of a job that mulligan's Slurm backend submitted, if its state directory still has that."""
    return _find_batch(attempt.workdir) if _own_name(attempt) else None


_find_batch = lru_cache(maxsize=256)(find_batch)


@lru_cache(maxsize=4096)
def command_of(submit_line: str) -> str:
    """Return a command line without the options that only say where, when and how large the job is to run.

    The script's own arguments stay, whatever they look like.
    """
    submit_line = WRAPPER_DIRECTORY.sub("/", submit_line)
    script = re.search(rf" --wrap[= ]| (?<!-[oe] ){_SCRIPT_NAME.pattern}| \S+\.(?:sbatch|slurm)\b", submit_line)
    end = script.start() if script else len(submit_line)
    return _PLACEMENT_OPTIONS.sub("", submit_line[:end]) + submit_line[end:]


def _work_of(attempt: PastAttempt) -> Hashable:
    """Return what is equal for attempts at the same work."""
    batch = batch_of(attempt)
    member = batch and batch.members.get(attempt.index or 0)
    if batch and member:
        return batch.resolve(member.log).rsplit(".", 3)[0]  # A log is named JOB.NUMBER.KEY.log.
    return attempt.workdir, attempt.name, attempt.index, command_of(attempt.submit_line)


def _own_name(attempt: PastAttempt) -> str | None:
    """Return the name without its unique suffix, if mulligan's Slurm backend submitted the job."""
    match = _BATCH_SUFFIX.fullmatch(attempt.name)
    return match[1] if match and attempt.workdir.endswith(match[2]) else None


def _table_of(attempt: PastAttempt) -> tuple[str, str] | None:
    """Return the run and the name of an array of mulligan's."""
    name = _own_name(attempt)
    return (os.path.dirname(attempt.workdir), name) if name else None


def _plain_name(attempt: PastAttempt, tables: set[tuple[str, str] | None]) -> str:
    """Return the name that says most about a job's kind of work.

    mulligan names an array after its table, and a row that is retried alone TABLE_ROW. sbatch calls any --wrap "wrap".
    """
    if name := _own_name(attempt):
        run = os.path.dirname(attempt.workdir)
        prefixes = (name[:end] for end in range(len(name), 0, -1) if name[end : end + 1] in ("", "_"))
        return next((prefix for prefix in prefixes if (run, prefix) in tables), name)
    wrapped = attempt.name == "wrap" and _WRAPPED_WORDS.search(attempt.submit_line)
    if not wrapped:
        return attempt.name
    words = [word for word in wrapped[1].split() if "=" not in word]  # A variable's value may be a secret.
    program = next(filter(_SCRIPT_NAME.fullmatch, words), words[0] if words else "")
    return f"wrap {os.path.basename(program)}".strip()
