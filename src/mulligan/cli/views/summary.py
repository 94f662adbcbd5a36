"""The summary of a run: how it stands, what gave up and why, and what to type next."""

import time
from collections.abc import Iterator, Mapping

from mulligan.cli import terminal
from mulligan.cli.hints import Hints
from mulligan.cli.views.live_jobs import LiveJobs
from mulligan.engine.checkpoints import describe_own_checkpoints
from mulligan.engine.probing import Probe
from mulligan.ledger import documents
from mulligan.ledger.documents import FailureGroup
from mulligan.ledger.lease import is_driven
from mulligan.ledger.records import JobRecord, KeptKind, RunRecord
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.why import describe_kept_files, kept_files
from mulligan.model.resources import format_duration
from mulligan.model.states import LIVE, JobState, RunState
from mulligan.model.text import plural

_MAX_FAILURE_GROUPS = 10


def show(store: RunStore, hints: Hints, max_cost: float | None) -> None:
    """Print the summary with which `run` and `retry` end."""
    show_headline(store)
    if max_cost is not None and (store.cost() or 0) > max_cost:
        terminal.show(f"It has passed its max_cost of {terminal.format_money(max_cost)}.")
    show_details(store, hints)


def show_live_headline(store: RunStore, live: LiveJobs) -> None:
    """Print the headline with the counts as they are now, and if the run has no controller, how those are known."""
    show_headline(store, live.total_counts())
    if not lacks_controller(store, store.run()):
        return
    line = "No controller is driving it now."
    if ended := live.ended():
        failed = sum(1 for _, attempt in ended if attempt.cause)
        outcome = f"{failed:,} in failure" if failed else "none in failure"
        line += f" {plural(len(ended), 'attempt has', 'attempts have')} ended since it had one, {outcome}."
    terminal.show(line)
    if live.probe.trouble:
        terminal.show(describe_probe_trouble(live.probe))


def describe_probe_trouble(probe: Probe) -> str:
    return f"The backend could not be asked, so attempts shown as live may have ended. {probe.trouble}"


def show_headline(store: RunStore, counts: Mapping[str, int] | None = None) -> None:
    """Print one line with the run's state, what it has spent, and its counts of jobs, by default the ledger's."""
    run = store.run()
    spent = format_duration(max(0, (run.ended or time.time()) - run.created))
    if cost := store.cost():
        spent += f" and {terminal.format_money(cost)}"
    title = f'Run "{run.name}"{documents.describe_values(run.source.params, run.source.arguments)}'
    subject = title if run.ended else f"{title} is"
    state = "unfinished" if lacks_controller(store, run) else run.state
    jobs = documents.describe_counts(counts or documents.count_states(store))
    terminal.show_headline(subject, state, f" after {spent}: {jobs}")


def show_details(store: RunStore, hints: Hints) -> None:
    """Print the paragraphs below the headline: each kind of failure, other remarks, and the commands to type next."""
    groups = documents.failure_groups(store)
    for group in groups[:_MAX_FAILURE_GROUPS]:
        terminal.show("", *_describe_failure(group))
    if other_groups := groups[_MAX_FAILURE_GROUPS:]:
        jobs = plural(sum(len(group.jobs) for group in other_groups), "more job")
        terminal.show("", f"{jobs} gave up, in {plural(len(other_groups), 'other way')}.")
    if remarks := list(_remarks(store)):
        terminal.show("", *remarks)
    if next_steps := list(_next_steps(store, hints, groups)):
        terminal.show("", *terminal.align_columns(next_steps, indent=""), wrap=False)


def lacks_controller(store: RunStore, run: RunRecord) -> bool:
    """Return whether a run is unfinished and no controller is running it."""
    return run.state is RunState.RUNNING and not is_driven(store, run)


def placeholder_of(store: RunStore, table: str) -> JobRecord | None:
    """Return the job that stands for a table while that has no rows, if there is one."""
    placeholder = store.job(f"{table}/")
    return placeholder if placeholder and not placeholder.removed else None


def _describe_failure(group: FailureGroup) -> Iterator[str]:
    yield f"{plural(len(group.jobs), 'job')} gave up: {terminal.join_names(group.jobs)}"
    yield f"  {group.cause}: {group.evidence}"
    if group.decision:
        yield f"  -> {group.decision}"
    if group.advice:
        yield f"  {group.advice}"


def _remarks(store: RunStore) -> Iterator[str]:
    """Yield lines on whatever else deserves attention, from paused launches to hooks that failed."""
    if notice := store.run().notice:
        yield notice
    for table, reason, count in store.held_counts():
        yield _describe_hold(store, table, reason, count)
    if by_cause := store.failed_attempts_by_cause():
        yield "Failures along the way: " + ", ".join(f"{count:,} {cause}" for cause, count in by_cause.items())
    if stale := list(store.stale_jobs()):
        yield "Stale, and not run again:"
        yield from (f"  {line}" for line in documents.describe_reasons(stale))
    if removed := [job.name for job in store.removed_unfinished_jobs()]:
        yield f"Tried without success, and no longer in the file or table: {terminal.join_names(removed)}"
    if files := [kept for kept in kept_files(store) if kept.kind not in (KeptKind.OWN, KeptKind.PARTIAL)]:
        yield f"Kept {plural(len(files), 'file or directory', 'files or directories')}, yours to delete:"
        yield from describe_kept_files(files)
    if checkpoints := store.run().ended and describe_own_checkpoints(store):
        yield checkpoints
    if hooks := store.failed_hooks():
        last = hooks[-1]
        yield f"{plural(len(hooks), 'hook')} failed. The last was {last.kind} ({last.failure}):"
        yield f"  {store.layout.hook_log(last)}"


def _describe_hold(store: RunStore, table: str | None, reason: str | None, count: int) -> str:
    if not table:
        return f"Held: {plural(count, 'job')}, since {reason}"
    if placeholder_of(store, table):
        return f"{table} has no rows, so whatever depends on it waits: {reason}"
    return f"Held: {plural(count, 'row')} of {table}, since {reason}"


def _next_steps(store: RunStore, hints: Hints, groups: list[FailureGroup]) -> Iterator[tuple[str, str]]:
    """Yield a label and a command line for each thing that the user may want to do next."""
    run = store.run()
    counts = documents.count_states(store)
    if groups:
        example = groups[0].jobs[0]
        yield "See why:", hints.command("why", example) if len(groups) == 1 else hints.command("why")
        job = store.job(example)
        if job and job.attempts:
            yield "Read a log:", hints.command("logs", job.name)
    # A program's jobs hold its code as it was, so `retry` would not see a fix.
    again = "run its program again" if run.source.is_from_program else hints.command("retry")
    if counts[JobState.CANCELLED] and not groups:
        yield "Run what was cancelled:", again
    elif groups or (counts[JobState.HELD] and run.ended):
        yield "Once fixed:", again
    if any(store.stale_jobs()):
        yield "Run what is stale:", hints.command("retry --force")
        yield "Or take it as it is:", hints.command("accept")
    if lacks_controller(store, run):
        has_live_jobs = any(counts[state] for state in LIVE)
        yield "Collect results and continue:" if has_live_jobs else "Continue:", hints.run_again()
        yield "Or cancel:", hints.command("cancel")
