"""Reading Snakemake's log as if its rule had been run without it.

Snakemake repeats a failed rule's command up to three times, and lists its files and settings. Any of those can speak of
a failure that did not happen. It also exits 1 whatever the rule did, and ends with a complaint of its own.
"""

import re

from mulligan.model.exit_statuses import SIGNAL_EXIT_BASE

# Every log that needs rewriting holds one of these.
_HINTS = ("Error in rule ", "Building DAG of jobs...", "RuleException:\n")
_MAX_COMMANDS = 20

_FAILED_COMMAND = re.compile(
    r"""(?ms)^(?:RuleException:\n)?CalledProcessError\ in\ [^\n]*+\nCommand\ '(?:(?!^CalledProcessError).)*?'
    \ (?:returned\ non-zero\ exit\ status\ (?P<status>\d{1,3})|died\ with\ <Signals\.\w++:\ (?P<signal>\d\d?)>)\.$""",
    re.VERBOSE,
)
# The end of the report of a failed job, whose command may have any indentation.
_SHELL_FIELD = re.compile(
    r"(?ms)^ ++shell:\n {8}(?P<command>(?:(?!^ ++shell:$).)*?)\n"
    r" ++\((?:one of the )?commands? exited with non-zero[^\n]*+"
)
_JOB_FIELD = re.compile(
    r" ++(?:input|output|log|jobid|benchmark|reason|wildcards|priority|threads|resources|conda-env|cluster_jobid): .*"
    r"| ++message: None"
)
_JOB_HEADING = re.compile(r" *+(?:(?:local)?(?:rule|checkpoint)|Error in rule) [\w.]++:")
_JOB_COUNTS = re.compile(r"(?m)^Job (?:stats|counts):\n(?:[^\n:]++\n)*?(?:total\s[\d ]++|\t\d++)$")
_BANNER = re.compile(r"(?m)^SNAKEMAKE\n=++\n(?:  [A-Z].*+\n)*+")
_REMOVED_OUTPUTS = re.compile(r"(?m)^Removing output files of failed job .*+\n.*+")
_EXCEPTION = re.compile(
    r'(?m)^(?:RuleException:\n)?(?P<name>\w++) in (?:rule \S++ in )?file "?(?P<file>[^"\n]+?)"?, line (?P<line>\d++)'
    r"(?::\n|\.$)"
)
_CHATTER = re.compile(
    r"""(?x) \ *+\[\w{3}\ \w{3}\ [ \d]\d\ [\d:]{8}\ \d{4}\] | ={8,80} | Shell\ command:.*+
    | \ *+[Rr]eason:\ (?:Missing\ output|Input\ files|Updated\ input).*+
    | (?:Activating\ (?:conda|singularity)|Submitted\ job\ \d|Checking\ status\ of|Cleanup\ job|Job\ failed,\ going).*+
    | Logfile\ .*(?::|:\ empty\ file|\ not\ found\.|\ is\ not\ a\ text\ file\.)
    | (?:Building\ DAG\ of\ jobs|Select\ jobs\ to\ execute|Execute\ \d++\ jobs)\.\.\.
    | (?:Using\ shell|Provided\ (?:cores|resources)|Elapsed\ time|Complete\ log(?:\(s\))?|host):\ .*+
    | Rules\ claiming\ more\ threads.*+ | Shutting\ down,\ this\ might.*+ | Storing\ output\ in\ storage\.
    | Exiting\ because\ a\ job\ execution\ failed.*+"""
)
_SUMMARY = "WorkflowError:\nAt least one job did not complete successfully."


def rule_status(text: str) -> int | None:
    """Return the exit status of the first command that Snakemake reports as failed, as a shell would give it."""
    failure = _FAILED_COMMAND.search(text) if "CalledProcessError in " in text else None
    if not failure:
        return None
    return int(failure["status"] or SIGNAL_EXIT_BASE + int(failure["signal"]))


def without_snakemake(text: str) -> str:
    """Return a cleaned log with only what the rules printed, and a line for any that failed."""
    if not any(hint in text for hint in _HINTS):
        return text
    has_failed_command = rule_status(text) is not None
    for field in list(_SHELL_FIELD.finditer(text))[-_MAX_COMMANDS:]:
        text = text.replace(f"Shell command: {field['command']}\n", "")
    for pattern in _BANNER, _JOB_COUNTS, _FAILED_COMMAND, _SHELL_FIELD, _REMOVED_OUTPUTS:
        text = pattern.sub("", text)
    text = _EXCEPTION.sub(r'  File "\g<file>", line \g<line>\n\g<name>: ', text.replace(_SUMMARY, ""))
    kept = []
    is_in_job = False
    for line in text.split("\n"):
        is_heading = bool(_JOB_HEADING.fullmatch(line))
        is_in_job = is_heading or (is_in_job and line.startswith(" "))
        if is_heading and "Error in rule" in line and not has_failed_command:
            kept.append(line.rstrip(":"))  # Nothing else may say that the rule failed, as when it ran on a cluster.
        elif not (is_heading or _CHATTER.fullmatch(line) or (is_in_job and _JOB_FIELD.fullmatch(line))):
            kept.append(line)
    if has_failed_command:
        kept.append("the rule's command exited with a non-zero status")
    return "\n".join(kept)
