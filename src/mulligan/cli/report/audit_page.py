"""The audit as one HTML page, in the report's styles. It has no script, and all that comes from Slurm is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from string import Template

from mulligan import __version__
from mulligan.audit.auditor import Audit, Workload
from mulligan.audit.sizes import Suggestion
from mulligan.audit.totals import FailureKind, Totals
from mulligan.cli import terminal
from mulligan.cli.report.page import content_hash, join_assets, read_asset
from mulligan.cli.views import audit as words
from mulligan.model.evidence import Cause
from mulligan.model.text import plural, printable

_STYLES = ("theme", "page", "audit")
_MAX_WORKLOADS = 500
_MAX_KINDS = 20
_OPEN_WORKLOADS = 3
_WORKLOAD_HEADINGS = ("Jobs", "Failed attempts", "CPU hours lost", "CPU used", "Memory used", "Time used")


class _Markup(str):
    """Text that is already HTML. Any other text is escaped on its way into an element."""


def render(audit: Audit) -> bytes:
    """Return the whole page."""
    style = join_assets(_STYLES, "css")
    headline = [_element("h1", "Slurm audit"), _element("p", words.describe_period(audit))]
    sections = [_element("header", *headline, _element("p.quiet", words.describe_outcomes(audit.totals)))]
    if audit.workloads:
        findings = _element("div#findings", _causes(audit.totals), _conclusions(audit))
        sections += [_figures(audit.totals), findings, _workloads(audit)]
    page = Template(read_asset("audit.html")).substitute(
        style=style,
        style_hash=content_hash(style),
        content="\n".join(sections),
        version=__version__,
        written=terminal.format_time(audit.until),
    )
    return page.encode()


def _element(selector: str, *children: str, **attributes: str) -> _Markup:
    """Return an element. The selector is its tag, with either its id or its classes, as in `p.quiet`."""
    tag_and_id, *classes = selector.split(".")
    tag, _, element_id = tag_and_id.partition("#")
    attributes |= {"id": element_id, "class": " ".join(classes)}
    written = "".join(f' {name}="{escape(value)}"' for name, value in attributes.items() if value)
    content = "".join(child if isinstance(child, _Markup) else escape(printable(child)) for child in children)
    return _Markup(f"<{tag}{written}>{content}</{tag}>")


def _figures(totals: Totals) -> _Markup:
    lost = totals.all_lost
    lost_share = lost.cpu / totals.reserved.cpu if totals.reserved.cpu else None
    figures = [
        ("CPU hours reserved", words.format_hours(totals.reserved.cpu), plural(totals.reserved.attempts, "attempt")),
        ("CPU hours lost", words.format_hours(lost.cpu), f"{words.format_share(lost_share)} of those reserved"),
        ("Failures that a retry cures", f"{totals.curable.attempts:,}", words.describe_hours(totals.curable)),
        ("CPU hours idle", words.format_hours(totals.cpu.idle), "in jobs that succeeded"),
    ]
    cells = (
        _element("div", _element("dt", name), _element("dd.value", value), _element("dd.quiet", note))
        for name, value, note in figures
    )
    return _element("dl#figures", *cells)


def _causes(totals: Totals) -> _Markup:
    """Return the table of what each cause lost."""
    rows = [_row("th", "Cause", words.HOURS_HEADINGS)]
    for cause, hours in totals.lost_by_cost:
        rows.append(_row("td", _cause_label(cause), words.hours_cells(hours)))
    rows.append(_row("td.sum", "All lost", words.hours_cells(totals.all_lost)))
    rows.append(_row("td.quiet", "All reserved", words.hours_cells(totals.reserved)))
    return _element("section", _element("h2", "What failures lost"), _element("table", *rows))


def _row(cell: str, first: str, others: Iterable[str]) -> _Markup:
    return _element("tr", *(_element(cell, text) for text in (first, *others)))


def _cause_label(cause: Cause) -> _Markup:
    return _element("span.outcome", _element(f"span.swatch.is-{cause}"), cause)


def _conclusions(audit: Audit) -> _Markup:
    sentences = [_element("li", _element("p", sentence)) for sentence in words.conclusions(audit)]
    notes = [_element("li", _element("p.quiet", note)) for note in words.coverage_notes(audit)]
    return _element("section", _element("h2", "What it shows"), _element("ul.items", *sentences, *notes))


def _workloads(audit: Audit) -> _Markup:
    """Return a row for each workload, which opens to show its failures and its advice."""
    note = "Those that lost most come first."
    if len(audit.workloads) > _MAX_WORKLOADS:
        note += f" These are the first {_MAX_WORKLOADS} of {len(audit.workloads):,}, and --json has all."
    headings = _element("div.workload.columns", *(_element("span", text) for text in ("Name", *_WORKLOAD_HEADINGS)))
    rows = (
        _workload(workload, words.workload_title(workload, audit), is_open=position < _OPEN_WORKLOADS)
        for position, workload in enumerate(audit.workloads[:_MAX_WORKLOADS])
    )
    card = _element("div.card", headings, *rows)
    return _element("section#workloads", _element("h2", "Workloads"), _element("p.note", note), card)


def _workload(workload: Workload, title: str, is_open: bool) -> _Markup:
    cells = (
        _element("span", _element("span.unit", f"{heading}: "), value)
        for value, heading in zip(words.workload_cells(workload), _WORKLOAD_HEADINGS, strict=True)
    )
    totals = workload.totals
    facts = [f"{words.describe_outcomes(totals)}.", *words.describe_retries(totals)]
    idle = {"CPU hours": totals.cpu.idle, "GiB hours": totals.memory.idle}
    if amounts := [f"{words.format_hours(hours)} {unit}" for unit, hours in idle.items() if hours is not None]:
        facts.append(f"Its successes left {' and '.join(amounts)} idle.")
    parts = [_element("p.quiet", " ".join(facts))]
    if workload.failures:
        parts.append(_failures(workload.failures))
    if workload.suggestions:
        parts.append(_advice(workload.suggestions))
    summary = _element("summary.workload", _element("strong", title), *cells)
    return _element("details", summary, _element("div", *parts), open="open" if is_open else "")


def _failures(kinds: Sequence[FailureKind]) -> _Markup:
    items = []
    for kind in kinds[:_MAX_KINDS]:
        finding = kind.finding
        facts = [words.describe_kind(kind), finding.fingerprint and f"fingerprint {finding.fingerprint}", finding.log]
        heading = _element(
            "h3", _cause_label(finding.cause), _element("span.quiet", plural(kind.lost.attempts, "attempt"))
        )
        detail = _element("p.quiet", "; ".join(filter(None, facts)))
        items.append(_element("li", heading, _element("p.evidence", finding.evidence), detail))
    if len(kinds) > _MAX_KINDS:
        items.append(_element("li.quiet", f"--json has {plural(len(kinds) - _MAX_KINDS, 'more kind')}."))
    return _element("ul.items", *items)


def _advice(suggestions: Sequence[Suggestion]) -> _Markup:
    parts = [_element("h3", "Next time")]
    lines = [escape(printable(line)) for suggestion in suggestions for line in suggestion.lines]
    if lines:
        parts.append(_element("pre", _Markup("\n".join(lines))))
    parts += (_element("p", words.describe_suggestion(suggestion)) for suggestion in suggestions)
    if lines:
        parts.append(_element("p.quiet", words.HOW_TO_APPLY))
    return _element("div.callout", *parts)
