"""Jobs as `why` prints them: those that were named, or else one for each kind of failure in the run."""

from collections.abc import Iterable, Sequence
from functools import cache

from mulligan.cli import terminal
from mulligan.cli.hints import Hints
from mulligan.cli.views import summary
from mulligan.cli.views.live_jobs import LiveJobs
from mulligan.engine.probing import Probe
from mulligan.ledger.documents import FailureGroup, failure_groups
from mulligan.ledger.records import JobRecord
from mulligan.ledger.run_store import RunStore
from mulligan.ledger.size_advice import SizeAdviser
from mulligan.ledger.why import explain_job
from mulligan.model.text import clipped, plural

_MAX_STORIES = 5
_MAX_STORIES_OF_RETRIES = 3
_MAX_ONE_LINE_GROUPS = 10
_MAX_EVIDENCE_LENGTH = 80

_adviser_of = cache(SizeAdviser)  # So that the stories of many rows read their table once.


def show_job(store: RunStore, job: JobRecord, probe: Probe, is_brief: bool = False) -> None:
    """Print a job's headline, a table of its attempts, and any advice."""
    explanation = explain_job(store, job, _adviser_of(store), probe.updated, is_brief)
    terminal.show_headline(explanation.subject, explanation.state, explanation.detail)
    terminal.show(*explanation.lines)


def show_jobs(store: RunStore, jobs: Iterable[JobRecord], probe: Probe) -> None:
    """Print the whole story of each job."""
    terminal.say(f'In the run "{store.name}":')
    for position, job in enumerate(jobs):
        if position:
            terminal.show("")
        show_job(store, job, probe)
    if probe.trouble:
        terminal.show("", summary.describe_probe_trouble(probe))


def show_run(store: RunStore, hints: Hints, probe: Probe) -> None:
    """Print the run's headline, a story for each kind of failure that made jobs give up, and then the other failures.

    Those get stories only if nothing gave up, and otherwise a line for each cause.
    """
    live = LiveJobs(store, probe)
    gave_up = failure_groups(store)
    retried = _retried_groups(store)
    summary.show_live_headline(store, live)
    untold = _show_stories(store, probe, gave_up, _MAX_STORIES, "Failed in the same way")
    _show_lines("Others gave up:", untold)
    untold = _show_stories(store, probe, retried, 0 if gave_up else _MAX_STORIES_OF_RETRIES, "Had the same cause")
    _show_lines("Had failed attempts, without giving up:", untold)
    unrecorded = _unrecorded_groups(live)
    _show_lines("Failed while there was no controller:", unrecorded)
    if len(gave_up) > _MAX_STORIES or any(len(group.jobs) > 1 for group in gave_up):
        terminal.show("", f"List all that gave up:  {hints.command('status --failed')}", wrap=False)
    if not (gave_up or retried or unrecorded):
        terminal.show("No job has failed or been retried.")


def _retried_groups(store: RunStore) -> list[FailureGroup]:
    """Group by cause the jobs that had a failed attempt and have not given up, the largest group first."""
    groups: dict[str, FailureGroup] = {}
    for name, cause, evidence in store.survived_failures():
        groups.setdefault(cause, FailureGroup(cause, None, evidence, None, None, [])).jobs.append(name)
    return sorted(groups.values(), key=lambda group: len(group.jobs), reverse=True)


def _unrecorded_groups(live: LiveJobs) -> list[FailureGroup]:
    """Group by how they ended the attempts whose failure no controller has recorded or diagnosed."""
    groups: dict[str | None, FailureGroup] = {}
    for job, attempt in live.ended():
        if attempt.cause:
            group = FailureGroup(attempt.cause, None, attempt.evidence, None, None, [])
            groups.setdefault(attempt.evidence, group).jobs.append(job.name)
    return list(groups.values())


def _show_stories(
    store: RunStore, probe: Probe, groups: Sequence[FailureGroup], count: int, label: str
) -> Sequence[FailureGroup]:
    """Tell the story of one job from each of the first groups, and name the rest. Return the groups that are left."""
    told = set()
    for group in groups[:count]:
        first, *others = group.jobs
        if first not in told and (job := store.job(first)):
            told.add(first)
            terminal.show("")
            show_job(store, job, probe, is_brief=True)
        if others:
            terminal.show(f"{label}: {terminal.join_names(others)}")
    return groups[count:]


def _show_lines(heading: str, groups: Sequence[FailureGroup]) -> None:
    """Print a line for each of the first groups, and count the rest."""
    if not groups:
        return
    rows = []
    for group in groups[:_MAX_ONE_LINE_GROUPS]:
        others = f" and {len(group.jobs) - 1:,} more" if len(group.jobs) > 1 else ""
        rows.append([group.jobs[0] + others, f"{group.cause}: {clipped(group.evidence or '', _MAX_EVIDENCE_LENGTH)}"])
    terminal.show("", heading, *terminal.align_columns(rows))
    if rest := groups[_MAX_ONE_LINE_GROUPS:]:
        jobs = plural(sum(len(group.jobs) for group in rest), "more job")
        terminal.show(f"  and {jobs}, in {plural(len(rest), 'other way')}")
