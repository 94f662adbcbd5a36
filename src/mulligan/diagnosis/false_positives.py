"""Recognising text that speaks of a failure without reporting one: code, commands, names, settings and advice.

A claim of a shortage must pass further tests, because to grow a job costs money, and never cures a bug or a mistake.
"""

import re

from mulligan.diagnosis.lines import message_of
from mulligan.model.evidence import Cause
from mulligan.model.resources import KIB, TIB

SHORTAGES = frozenset({Cause.MEMORY, Cause.GPU_MEMORY, Cause.DISK, Cause.TIMEOUT})

_MAX_SCRIPT_LINES = 40
_MAX_LINES_OF_A_FRAME = 5  # Python follows each with its source, and with marks under that.
# How many characters before a match are searched for each kind of context.
_NAME_REACH = 60
_DENIAL_REACH = 60
_HEDGE_REACH = 90
_URL_REACH = 300

# These are tried on a whole line.
_PYTHON_FRAME = re.compile(r'File "[^"]*+", line \d+')
# A stack frame of Python, the JVM, Node, gdb, Ruby, Julia or Go.
_FRAME = re.compile(
    r"""(?x) File\ "[^"]*+",\ line\ \d+ | at\ (?:async\ |new\ )?[\w$.<>/@`\[\]-]++\ ?\( | at\ /\S++$
    | (?:frame\ )?\#\d++:?\s | from\ \S+:\d+:in\  | \[\d++\]\ [\w\#]++[(\ ]?.*\ at\ \S+:\d | \S+\.go:\d++(?:\ \+0x|$)
    | [\w./-]++(?:\(\*\w++\)[\w.]++)?\((?:0x|\{0x|\.\.\.\)) | \.\.\.\ \d++\ (?:more|common)"""
)
_EXCEPTION_NAME = re.compile(r"[\w.$]++(?::\s|:?$)")
# An echoed command, a line of source, usage text, a scheduler's directive, or a test runner's report of a test.
_QUOTED_LINE = re.compile(
    r"""(?x) \++\  | \$\  | >\s{3} | >>>\ | (?:-*+>|❱)\ *+\d++\  | \d++(?:\ ++[|│]|[|│]\s) | \d{1,4}+\ {4,}+[a-z]
    | (?:raise|except)\ \(?[\w.]++(?:[(:,]|$|\ as\ |\ from\ ) | throw\ (?:new\ |er;) | \}?\ ?catch\ ?\( | def\ \w++\(
    | (?:el)?if\ .*(?::|\{|;\ then)$ | (?:echo|printf|grep)\ ["'-]
    | (?:print|warnings\.warn|logger\.\w++|console\.\w++)\( | assert\ \w++[.(] | [\w.]++\ =\ [\w.]++\(
    | \[--?[a-zA-Z] | (?:-\w,\ )?--[a-z][\w-]++(?:[ =]\S++)?\ {2} | \#(?:SBATCH|PBS|BSUB)\ | //[ ]
    | \.\.\.\ (?:value|obtained|expected)\b
    | (?:---\ (?:PASS|SKIP)|===\ (?:RUN|PAUSE|CONT)|PASS(?:ED)?\b|(?:not\ )?ok\ \d|[✓✔√✕●]|\d++\)\ [a-z])
    | (?i:(?:running|executing)(?:\ command)?:\ |command\ line:)"""
)
_PASSED_TEST = re.compile(r" (?:PASSED|SKIPPED|XFAIL)\b|\.\.\. ok$")
# The "~~~^^^" under a quoted line of source.
_UNDERLINE = re.compile(r"\s*+~*+\^[~^]*+\s*+$")
# A table's heading has only words, and either stands in columns or has a rule under each column.
_ONLY_WORDS = re.compile(r"[A-Za-z\s|,_/()%#-]++")
_COLUMN_GAP = re.compile(r"\s*+\|\s*+|\s{2,}+|\t|,(?=\w)")
_COLUMN_RULES = re.compile(r"[\s|+]*+(?:[-=]{2,}+[\s|+]++)++[-=]{2,}+[\s|+]*+")
_MIN_COLUMNS = 3
_MAX_TABLE_WIDTH = 400
_SCRIPT_HEADING = re.compile(r"\s*+(?:Command executed|shell):\s*+$")
_COMPILER_OR_ASSERTION = re.compile(
    r"\S+:\d+:\d+: (?:error|warning|note):|\w+_test\.go:\d+:"
    r"|(?:E +)?(?:[\w.]*Assertion\w*Error|Expected|Received):"
)
_GO_TEST_EXPECTATION = re.compile(r"_test\.go:\d++: .{0,300}\bwant\b")

# These are tried on the text before a match.
# The start of a test's name, a flag, or an identifier such as "handle_out_of_memory".
_START_OF_NAME = re.compile(
    r"""(?x)(?: (?:\b[Tt]est|\bshould|(?<![\w-])(?:--(?!-)|-XX:|-D))[\w+.-]* | (?:[a-z]|\b\d)\d*+_ | ::test\w*\[[^\]]*
    | (?:\b(?:named?|test|symbol)\ ['"`] | [Rr]aises\( | TypeError:\ ' | DefFoundError:\ \w++[./])[\w./ ]*
    )$"""
)
_START_OF_URL = re.compile(r"""\w://[^\s'"/]++/(?:[^\s'"]*[/?=&#_-])?$""")
# "no", "if", "to avoid", "retry on" and the like.
_DENIAL = re.compile(
    r"""(?ix)(?: \b(?:no|not|never|without|wasn't|isn't|zero)\ (?:an?\ |been\ |due\ to\ |caused\ by\ )?
    | \b(?:(?<!check\ )if|in\ case|unless|(?<!check\ )whether)\ [^.:;,]{0,45}
    | \b(?:want|expected)\ (?:an?\ )?(?:out\ of\ )? | \b(?:avoid|prevent|reduce\ the\ risk)\w*\ [^.:;,]{0,30}
    | \b(?:retry|retries|watching|waiting|listening|checking|monitoring|polling|handlers?)\ (?:on|for)\ [\w ]{0,12}
    )$"""
)
_HEDGE = re.compile(
    r"(?i)\b(?:may(?![ -]++\d)|might|could (?:be|mean|indicate)|can (?:be|happen|cause|occur|lead)|possibl[ey]|perhaps"
    r"|maybe|potential(?:ly)?|e\.g|for example|such as|(?:common|usual|typical) (?:cause|reason)s?|probabl[ey]|likely"
    r"|usually|often|check (?:if|that|whether)|make sure)(?!\w)"
)
_PARENTHESES = re.compile(r"\([^()]*+\)")
_OTHER_SUSPECTS = re.compile(r"(?i)(?:\bor (?:an? |by |the |due to )*+|\bif the (?:problem|error|issue) persists.*)$")

# These are tried on a match, or on the text after it.
_ADVICE = re.compile(r"(?i)\bto (?:avoid|prevent)\b")
_REST_OF_NAME = re.compile(
    r"_[a-z]|[\w-]*+\.(?:py|sh|txt|log|json|ya?ml|csv|md|html?|go|rs|java|js|c|cc|cpp)\b|\w*Test"
)
# A setting or a count that is off, as in "OOMKilled: false".
_SWITCHED_OFF = re.compile(
    r"""(?ix) \w*+(?:\ (?:events|count|kills))?["']?\s?[:=?]\s*+
    ["']?(?:false|none|null|no|off|disabled|0)(?:$|[\s,;"'}]\W*+\w*+(?:$|["=:]))"""
)

_IMPOSSIBLE_SIZES = {Cause.MEMORY: 16 * TIB, Cause.GPU_MEMORY: TIB}
_BYTES_PER_UNIT: dict[str, int] = {unit: KIB**power for power, unit in enumerate("bkmgtpe")}
# The size that an allocation asked for, as in "Tried to allocate 2.50 GiB".
_REQUESTED_SIZE = re.compile(
    r"""(?ix) (?:(?:alloc|request|reserve|\bsize)[a-z\ ()':=\[]{0,40}?(?<![a-z]) | [(\ ](?=-\d++\ bytes))
    (?:\d++(?:x\d++)++\ \()?  # A shape may come before its size.
    (?P<number>-?\d[\d,]{0,30}+(?:\.\d{0,20}+)?(?:e\+?\d\d?)?)\ ?(?:(?P<unit>[kmgtpe])i?b\b)?"""
)


def is_frame(line: str) -> bool:
    """Tell whether a line is a frame of a stack trace."""
    return bool(_FRAME.match(message_of(line)))


def follows_frames(lines: list[str], index: int) -> bool:
    """Tell whether a line comes just after a stack frame, as the end of a traceback does."""
    return any(map(is_frame, lines[max(0, index - _MAX_LINES_OF_A_FRAME) : index]))


def is_quotation(lines: list[str], index: int) -> bool:
    """Tell whether a whole line is a stack frame, code, a command, usage text, a passed test or a table's heading."""
    message = message_of(lines[index])
    if _FRAME.match(message) or _QUOTED_LINE.match(message) or _PASSED_TEST.search(message):
        return True
    next_line = lines[index + 1] if index + 1 < len(lines) else ""
    if _UNDERLINE.match(next_line) or _is_table_heading(message, next_line):
        return True
    follows_python_frame = index > 0 and _PYTHON_FRAME.match(message_of(lines[index - 1]))
    if follows_python_frame and _indent(lines[index]) > _indent(lines[index - 1]):
        return not _EXCEPTION_NAME.match(message)
    return _is_in_printed_script(lines, index)


def is_only_named(line: str, start: int, end: int) -> bool:
    """Tell whether the words at `line[start:end]` are part of a name, a path, a URL, a setting or a piece of advice."""
    words = line[start:end]
    before = _text_before(line, start, _NAME_REACH)
    if _ADVICE.search(line, start, end) or _is_quoted_code(line, start):
        return True
    if _START_OF_NAME.search(before) or _REST_OF_NAME.match(line, end) or _SWITCHED_OFF.match(line, end):
        return True
    if " " in words:
        return False
    if "_" in words and words.islower() and line.startswith("=", end):
        return True
    is_in_path = before.endswith("/") and words.islower() and line[end : end + 1] in ("/", "-", "")
    return is_in_path or bool(_START_OF_URL.search(line, max(start - _URL_REACH, 0), start))


def is_denied(line: str, start: int) -> bool:
    """Tell whether what begins at `start` is said not to have happened, or is only supposed."""
    return bool(_DENIAL.search(_text_before(line, start, _DENIAL_REACH)))


def is_hedged(line: str, start: int) -> bool:
    """Tell whether the sentence that leads up to `start` is unsure, as "this may be due to" is."""
    sentence = _text_before(line, start, _HEDGE_REACH).rpartition(". ")[2]
    return bool(_HEDGE.search(_PARENTHESES.sub("", sentence)))


def is_one_guess_of_many(line: str, start: int, end: int) -> bool:
    """Tell whether `line[start:end]` is in a list of suspects, from a program that cannot tell why it failed."""
    is_listed_first = line.startswith((" or ", ", or "), end) and is_hedged(line, start)
    return is_listed_first or bool(_OTHER_SUSPECTS.search(line, 0, start))


def is_impossible_request(cause: Cause, lines: list[str], index: int) -> bool:
    """Tell whether a failed allocation was for a negative size, or for more than any machine has."""
    if cause not in _IMPOSSIBLE_SIZES:
        return False
    # Only the first number counts. The limits that follow it are often "unlimited", written as 2**63.
    request = _REQUESTED_SIZE.search(" ".join(lines[index : index + 2]))
    if not request and index and "alloc" in lines[index - 1]:
        request = _REQUESTED_SIZE.search(lines[index - 1])
    if not request:
        return False
    unit = (request["unit"] or "b").lower()
    size = float(request["number"].replace(",", "")) * _BYTES_PER_UNIT[unit]
    return size >= _IMPOSSIBLE_SIZES[cause] or size < -1  # -1 is more often an error code than a size.


def _is_table_heading(message: str, next_line: str) -> bool:
    if not next_line or len(message) > _MAX_TABLE_WIDTH or not _ONLY_WORDS.fullmatch(message):
        return False
    columns = _COLUMN_GAP.split(message.strip("| "))
    return len(columns) >= _MIN_COLUMNS or bool(_COLUMN_RULES.fullmatch(message_of(next_line)))


def _text_before(line: str, position: int, width: int) -> str:
    return line[max(position - width, 0) : position]


def _is_quoted_code(line: str, position: int) -> bool:
    """Tell whether a position is in a name or value that a compiler or an assertion quotes, which can say anything."""
    if _GO_TEST_EXPECTATION.search(line):
        return True
    before = line[:position]
    is_inside_quotes = before.count("'") % 2 or before.count('"') % 2 or "\N{LEFT SINGLE QUOTATION MARK}" in before
    return bool(is_inside_quotes and _COMPILER_OR_ASSERTION.match(message_of(line)))


def _indent(line: str) -> int:
    """Return the column at which a line's message starts."""
    return len(line.rstrip()) - len(message_of(line))


def _is_in_printed_script(lines: list[str], index: int) -> bool:
    """Tell whether a line is in the failed script that a workflow manager prints, indented, under a heading."""
    if not lines[index].startswith("  "):
        return False
    for earlier in range(index - 1, max(index - _MAX_SCRIPT_LINES, -1), -1):
        if _SCRIPT_HEADING.match(lines[earlier]):
            return _indent(lines[index]) > _indent(lines[earlier])
        if not lines[earlier].startswith("  "):
            return False
    return False
