"""Saving the end of a failed attempt's log with its secrets masked, for the report to show.

The report cannot mask a log itself: only the controller has all of the variables that the job could read.
"""

from contextlib import suppress

from mulligan.engine.secrets import environments_of
from mulligan.model.jobs import Job
from mulligan.model.text import mask_part

_MAX_LINES = 20
_MAX_LENGTH = 2000


def save_log_end(path: str, log: str, job: Job | None) -> None:
    """Save a log's last lines. Nothing depends on them, so they are done without if the disk is full.

    A job that has left the plan has none saved, since its secrets are no longer known.
    """
    from mulligan.diagnosis.lines import clean  # A run without failures never pays for loading it.

    text = clean(log).rstrip()
    if not (text and job):
        return
    lines = text[-_MAX_LENGTH:].split("\n")
    if len(text) > _MAX_LENGTH and len(lines) > 1:
        del lines[0]  # It is only the end of a line.
    start = len(text) - len("\n".join(lines[-_MAX_LINES:]))
    with suppress(OSError), open(path, "w", encoding="utf-8", errors="replace") as file:
        file.write(mask_part(text, start, len(text), *environments_of(job)))
