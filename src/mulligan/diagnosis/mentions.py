"""Text that speaks of a failure without reporting one: code, commands, names, settings and advice."""

import re

from mulligan.diagnosis.lines import message

_PYTHON_FRAME = re.compile(r'File "[^"]*+", line \d+')
_FRAME = re.compile(
    r"""(?x) File\ "[^"]*+",\ line\ \d+ | at\ (?:async\ |new\ )?[\w$.<>/@`\[\]-]++\ ?\( | at\ /\S++$
    | (?:frame\ )?\#\d++:?\s | from\ \S+:\d+:in\  | \[\d++\]\ [\w\#]++[(\ ]?.*\ at\ \S+:\d | \S+\.go:\d++(?:\ \+0x|$)
    | [\w./-]++(?:\(\*\w++\)[\w.]++)?\((?:0x|\{0x|\.\.\.\)) | \.\.\.\ \d++\ (?:more|common)"""
)
_EXCEPTION_HEAD = re.compile(r"[\w.$]++(?::\s|:?$)")
_QUOTED = re.compile(
    r"""(?x) \++\  | \$\  | >\s{3} | >>>\ | (?:-*+>|❱)\ *+\d++\  | \d++(?:\ ++[|│]|[|│]\s) | \d++\ {4,}+[a-z]
    | (?:raise|except)\ \(?[\w.]++(?:[(:,]|$|\ as\ |\ from\ ) | throw\ (?:new\ |er;) | \}?\ ?catch\ ?\( | def\ \w++\(
    | (?:el)?if\ .*(?::|\{|;\ then)$ | (?:echo|printf|grep)\ ["'-]
    | (?:print|logger\.\w++|console\.\w++)\( | assert\ \w++[.(] | [\w.]++\ =\ [\w.]++\(
    | \[--?[a-zA-Z] | (?:-\w,\ )?--[a-z][\w-]++(?:[ =]\S++)?\ {2} | \#(?:SBATCH|PBS|BSUB)\ | //[ ]
    | \.\.\.\ (?:value|obtained|expected)\b
    | (?:---\ (?:PASS|SKIP)|===\ (?:RUN|PAUSE|CONT)|PASS(?:ED)?\b|(?:not\ )?ok\ \d|[✓✔√✕●]|\d++\)\ [a-z])
    | (?i:(?:running|executing)(?:\ command)?:\ |command\ line:)"""
)
_PASSED_TEST = re.compile(r" (?:PASSED|SKIPPED|XFAIL)\b|\.\.\. ok$")
_UNDERLINE = re.compile(r"\s*+~*+\^[~^]*+\s*+$")
_SCRIPT_START = re.compile(r"\s*+(?:Command executed|shell):\s*+$")
_LONGEST_SCRIPT = 40

# Each is tried on the few characters before or after a match.
_IN_A_NAME = re.compile(
    r"""(?x)(?: (?:\b[Tt]est|\bshould|(?<![\w-])(?:--(?!-)|-XX:|-D))[\w+.-]* | (?:[a-z]|\b\d)\d*+_ | ::test\w*\[[^\]]*
    | (?:\b(?:named?|test|symbol)\ ['"`] | [Rr]aises\( | TypeError:\ ' | DefFoundError:\ \w++[./])[\w./ ]*
    )$"""
)
_IN_A_URL = re.compile(r"""\w://[^\s'"/]++/(?:[^\s'"]*[/?=&#_-])?$""")
_NAME_GOES_ON = re.compile(
    r"_[a-z]|[\w-]*+\.(?:py|sh|txt|log|json|ya?ml|csv|md|html?|go|rs|java|js|c|cc|cpp)\b|\w*Test"
)
_SWITCHED_OFF = re.compile(
    r"""(?ix) \w*+(?:\ (?:events|count|kills))?["']?\s?[:=]\s*+
    ["']?(?:false|none|null|no|off|disabled|0)(?:$|[\s,;"'}]\W*+\w*+(?:$|["=:]))"""
)
_DENIED = re.compile(
    r"""(?ix)(?: \b(?:no|not|never|without|wasn't|isn't|zero)\ (?:an?\ |been\ |due\ to\ |caused\ by\ )?
    | \b(?:(?<!check\ )if|in\ case|unless|(?<!check\ )whether)\ [^.:;,]{0,45}
    | \b(?:want|expected)\ (?:an?\ )?(?:out\ of\ )? | \b(?:avoid|prevent|reduce\ the\ risk)\w*\ [^.:;,]{0,30}
    | \b(?:retry|retries|watching|waiting|listening|checking|monitoring|polling|handlers?)\ (?:on|for)\ [\w ]{0,12}
    )$"""
)
_QUOTES_CODE = re.compile(
    r"\S+:\d+:\d+: (?:error|warning|note):|\w+_test\.go:\d+:"
    r"|(?:E +)?(?:[\w.]*Assertion\w*Error|Expected|Received):"
)
_WANTED = re.compile(r"_test\.go:\d++: .{0,300}\bwant\b")
_ADVISED = re.compile(r"(?i)\bto (?:avoid|prevent)\b")
_HEDGE = re.compile(
    r"(?i)\b(?:may(?![ -]++\d)|might|could (?:be|mean|indicate)|can (?:be|happen|cause|occur|lead)|possibl[ey]|perhaps"
    r"|maybe|potential(?:ly)?|e\.g|for example|such as|(?:common|usual|typical) (?:cause|reason)s?|probabl[ey]|likely"
    r"|usually|often|check (?:if|that|whether)|make sure)(?!\w)"
)


def is_frame(line: str) -> bool:
    return bool(_FRAME.match(message(line)))


def is_quotation(lines: list[str], index: int) -> bool:
    """Whether the whole line is a stack frame, source code, an echoed command, usage text or a test that passed."""
    text = message(lines[index])
    if _FRAME.match(text) or _QUOTED.match(text) or _PASSED_TEST.search(text):
        return True
    if index + 1 < len(lines) and _UNDERLINE.match(lines[index + 1]):
        return True
    if index and _PYTHON_FRAME.match(message(lines[index - 1])) and _indent(lines, index) > _indent(lines, index - 1):
        return not _EXCEPTION_HEAD.match(text)
    return _in_script(lines, index)


def is_named_only(line: str, start: int, end: int) -> bool:
    """Whether the words are part of a name, a path, a URL or a setting."""
    before = line[max(start - 60, 0) : start]
    if _ADVISED.search(line, start, end) or _is_quoted_code(line, start):
        return True
    if _IN_A_NAME.search(before) or _NAME_GOES_ON.match(line, end) or _SWITCHED_OFF.match(line, end):
        return True
    in_a_path = before.endswith("/") and line[start:end].islower() and line[end : end + 1] in ("/", "-", "")
    return (in_a_path or bool(_IN_A_URL.search(line, max(start - 300, 0), start))) and " " not in line[start:end]


def is_denied(line: str, start: int) -> bool:
    """Whether what follows is said not to have happened, or is only supposed."""
    return bool(_DENIED.search(line[max(start - 60, 0) : start]))


def is_hedged(line: str, start: int) -> bool:
    sentence = line[max(start - 90, 0) : start].rpartition(". ")[2]
    return bool(_HEDGE.search(re.sub(r"\([^()]*+\)", "", sentence)))


def _is_quoted_code(line: str, start: int) -> bool:
    """Compilers and assertions quote names and values, which can say anything."""
    if _WANTED.search(line):
        return True
    within = line.count("'", 0, start) % 2 or line.count('"', 0, start) % 2 or "\u2018" in line[:start]
    return bool(within and _QUOTES_CODE.match(message(line)))


def _indent(lines: list[str], index: int) -> int:
    return len(lines[index].rstrip()) - len(message(lines[index]))


def _in_script(lines: list[str], index: int) -> bool:
    """Workflow managers print the failed script, indented, under a heading."""
    if not lines[index].startswith("  "):
        return False
    for earlier in range(index - 1, max(index - _LONGEST_SCRIPT, -1), -1):
        if _SCRIPT_START.match(lines[earlier]):
            return _indent(lines, index) > _indent(lines, earlier)
        if not lines[earlier].startswith("  "):
            return False
    return False
