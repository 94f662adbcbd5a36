"""Choosing the part that holds the table, in a file of `[sections]` such as an Illumina sample sheet."""

import re
from collections.abc import Sequence

from msgspec import Struct

from mulligan.model.errors import input_error
from mulligan.spec import limits
from mulligan.spec.tables.headers import HeaderChoice

_USUAL_NAME = r"(?i:header|reads|(?:[\w .-]*[_ ])?(?:settings|data))"
_MAIN_NAMES = ("data", "bclconvert_data")  # Where the two versions of Illumina's sample sheet list their samples.

# A line that starts a section. Only a usual name may have a note after it, since any other could be a row's value.
TITLE = rf' *"?\[(?:(?P<usual>{_USUAL_NAME})\]"?(?:[,;\t ][^\r\n]*+)?|(?P<other>\w[\w .-]*+)\]"?[,;\t ]*+)(?![^\r\n])'


class Section(Struct, frozen=True):
    """One section, or whatever is above the first."""

    name: str  # In lower case. It is "" for what is above the first title.
    line: int
    header: HeaderChoice | None  # None if it has no rows.


def section_name(title: re.Match[str]) -> str:
    """Return the name in a match of TITLE."""
    return (title["usual"] or title["other"]).lower()


def choose_section(sections: Sequence[Section], file: str) -> str | None:
    """Return the name of the sections that hold the table, or None if the file only seems to have sections.

    Several have that name if files were joined. The first of `sections` is what is above the first title.
    """
    above, *titled = sections
    has_rows_above = above.header is not None and not all(row.is_comment for row in above.header.top)
    if has_rows_above and not any(re.fullmatch(_USUAL_NAME, section.name) for section in titled):
        return None
    if len(titled) > limits.SECTIONS:
        message = f"this passes the limit of {limits.SECTIONS:,} [sections]. Split the file."
        raise input_error(message, file, titled[-1].line)
    candidates = sections if has_rows_above else titled
    best = max(candidates, key=_score)
    if any(_score(best)):
        return best.name
    if len(candidates) > 1 and any(section.header for section in titled):
        message = 'this file has [sections], and none has a column that the job uses. Name one in "key".'
        raise input_error(message, file, titled[0].line)
    return None


def _score(section: Section) -> tuple[int, bool, bool]:
    matches = section.header.matches if section.header else 0
    return matches, section.name in _MAIN_NAMES, section.name.endswith("data")
