"""Reading only the task that ended a Nextflow run, as if it had been run without Nextflow.

The log also holds other tasks, the ones that were retried or killed afterwards, and Nextflow's own shutdown.
"""

import re

_BANNER = "N E X T F L O W"
# The sections end at the first line that is neither indented nor one of their headings.
_REPORT = re.compile(
    r"(?P<reason>Error executing process > .*+\n\s*+Caused by:\n(?:(?:[ \t].*+)?\n)++)"
    r"(?P<sections>(?:(?:Command [a-z ]++:|[ \t].*+)?\n)*+)"
)
_TASK_OUTPUT = re.compile(r"(?m)^Command (?:output|error|wrapper):\n(?!  \(empty\))((?:(?: .*+)?\n)*+)")


def without_nextflow(text: str) -> str:
    """Return what the last run's first failed task printed, and then Nextflow's reason, if the log reports one."""
    report = _REPORT.search(text + "\n", max(text.rfind(_BANNER), 0))
    if not report:
        return text
    output = "".join(_TASK_OUTPUT.findall(report["sections"]))
    return re.sub(r"(?m)^  ", "", output) + report["reason"]
