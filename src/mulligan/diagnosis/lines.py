"""Turning a raw log into plain lines, and telling what kind of line each is, whatever its subject."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from mulligan.model.evidence import LOG_END_BYTES
from mulligan.model.text import mask_part, printable

Environments = Sequence[Mapping[str, str]]  # The variables that a job could read, whose secret values are masked.

_MAX_LINE_WIDTH = 1500
_PIECE_OVERLAP = 150  # So that a message which a cut would split is whole in one of the pieces.
_MAX_QUOTE_WIDTH = 200
_MAX_WIDTH_CLEANED = 2000
_MIN_QUOTED_AFTER = 70  # Characters from the position of interest on, below which a quote skips the line's start.
_QUOTED_BEFORE = 80  # Characters before that position, when it does.
_LEVEL_WITHIN = 160  # Characters from the start of a line.
_EXCEPTION_WITHIN = 300
_MAX_TRACEBACK_LINES = 30
_MIN_ROWS_OF_RESULTS = 10
_MAX_RECORD_LINES = 6
_LINES_CACHED = 64  # Many tests of one line, and of its neighbours, each need its message.

# A terminal's escape codes, such as those for colours and titles.
_ESCAPE_CODE = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]{0,40}+[ -/]{0,4}+[@-~]|\x1b[\]P^_][^\x07\x1b\n]{0,2000}+(?:\x07|\x1b\\)?|\x1b[ -/]?[0-~]"
)
# Control characters, and the one letter whose lower case is longer, which would shift every position after it.
_REPLACED_BY_SPACE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u0130\ufeff]")
# How launchers mark the process that wrote a line: "[rank3]:", "[1,3]<stderr>:", "3:" or "(Worker pid=31)".
_RANK = r"\[(?:rank|default)\d+\]:|\[\d+,\d+\]<std\w+>:|\[\d+\](?= ?[A-Z])|\d{1,5}:(?= )|\(\w+ pid=\d+[^)]{0,40}\)"
# What launchers and loggers put before a message: a rank, a time, a source line or a level.
_STAMPS = re.compile(
    rf"""(?x:\s*+(?:
      (?-x:{_RANK})
    | \[?(?:\d{{2,4}}[-/.]\d\d[-/.]\d{{2,4}}[T ]|\d\d-\d\d\ |[A-Z][a-z]{{2}}[ -]{{1,2}}\d\d?\ |[IWEF]\d{{4}}\ )?
      \d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|\ ?[+-]\d\d:?\d\d|\ UTC)?\]?:?
    | \#\d+\ \d+\.\d+(?=\s) | [\w.-]{1, 40}[-_]\d\ +\|(?=\ )  # BuildKit and Compose
    | \[\ *\d+\.\d+\] | \{{[\w.]+:\d+\}} | \[?[\w.]+\.py:\d+\] | [-|│](?=\ )
    | \[?(?:INFO|DEBUG)\b\]?:? | ERROR(?=\ \d\d-\d\d\ |\ +-\ )
    )){{0,8}}+\s*+"""
)
_JSON_MESSAGE = re.compile(r'"(?:msg|message|err|error|event|log)": ?"((?:\\.|[^"\\])++)')

# A log level. The group `mild` holds those below an error.
_LEVEL = re.compile(
    r"""(?x) (?P<mild> \b(?:WARN(?:ING)?|[Ww]arn(?:ing)?(?=[:\]"(]|\ in\ |\t|\ msg)|(?:INFO|DEBUG|NOTICE)\b
            |[Nn]ote:|NOTE:|(?i:hint|tip):)
        | \wWarning: | \b(?:level=|"level":\ ?"?)(?:info|debug|[1-4]0) | ^\[?[WI]\d{0,4}[ :] | :\ [WI]\ \w++/ )
    | \b(?:ERROR|FATAL|CRITICAL|SEVERE|[Ee]rror|[Ff]atal)\b | \w(?:Error|Exception)\b"""
)
# A line that announces a warning in the next line, as R's and Python's do.
_WARNING_FOLLOWS = re.compile(r"Warning(?: messages?| in .*)?:$|Exception ignored (?:in|on)")
# What names no level and yet is no error: one of R's numbered warnings, or a remark in brackets.
_ASIDE = re.compile(r"\d++: In \S.* : \S|\([a-z][^()]*+\)\s*+$")
_PYTHON_WARNING = re.compile(r"\S+:\d++: \w*Warning: ")
# How Python introduces the traceback of an exception that does not stop the program.
_IGNORED_TRACEBACK = ("Exception ignored", "Error in atexit", "--- Logging error")
# Trouble in setting a job up, after which a shell goes on: in a profile, with modules or conda, or in tidying up.
_SET_UP = re.compile(
    r"""(?x) \S*?/(?:\.(?:bash|zsh|t?csh)\w*+|\.?profile|profile\.d/[^\s:]++|bashrc):\  | Lmod\ has\ detected
    | ModuleCmd_\w++\.c | .{0,40}Unable\ to\ locate\ a\ modulefile | (?:mkdir|ln):\ .*File\ exists$
    | (?:rm|rmdir|chmod|chown|tput|stty):\ (?!.*(?:space|quota|Input/output|Stale))
    | .{0,120}\b(?:module|conda|(?:de)?activate|nvidia-smi):\ (?:command\ not\ found|No\ such\ file)
    | .{0,80}'conda\ (?:activate|init)' | .{0,40}Could\ not\ find\ conda\ environment
    | .{0,40}(?:couldn't\ chdir|getcwd).*No\ such\ file"""
)
_NORMAL_END = re.compile(
    r"(?i)\W*+(?:(?:all|job|script|run|program) )?(?:done|ends|ended|finished|completed?)"
    r"(?: successfully)?(?:\W*+$| at )"
)
_SHUTDOWN = re.compile(r"(?i)\b(?:shut(?:ting)? down|shutdown ?hook)")
_RETRYING = re.compile(
    r"""(?ix) \b(?:retrying|will\ (?:be\ )?(?:retry|retried|try\ again)|trying\ again|reconnecting|backing\ off
    | is\ retried|retry\ (?:in\ |loop|\#?\d)|sleeping\ (?:for\ )?\d|(?:tries|retries|attempts)\ (?:left|remaining))"""
)
_GIVING_UP = re.compile(r"(?i)not retrying|(?:no|\b0) (?:more )?retries|giving up")
_CARRYING_ON = re.compile(
    r"""(?ix) \b(?:fall(?:ing|s)?[ -]?back\ (?:to|on)|continuing|ignoring|ignored\b(?!\ in)|skipping|non-?fatal|harmless
    | safely\ ignore|recovered|resum(?:ing|ed)|restored\ from|(?:reducing|halving|lowering)\ (?:the\ )?batch
    | (?:switching|reverting)\ to|(?:with|using|trying)\ (?:a\ )?smaller|spilling\ to|splitting\ (?:the\ )?batch
    | proceeding|using\ .{1,30}\ instead|not\ a\ failure|will\ be\ disabled
    | previous\ (?:attempt|run|job))"""
)
_LOST_WORK = re.compile(r"(?i)kill|restart|retry|ran out|lost|died|fail|abort|terminat")
_RECOVERY = re.compile(r"(?i)\b(?:succeeded|recovered|reconnected)\b")
_PROGRESS = re.compile(
    r"""(?ix) \b(?:epoch|step|iter(?:ation)?|batch|chunk|shard|frame|sample|record|row|page|part)s?\W{1,3}\d
    | \b(?:succe(?:ss|ed)\w*|done|finished|completed?|processed|processing|downloaded|uploaded|fetched|loaded|wrote
      |written|saved|(?:re)?connected|recovered|resum(?:ed|ing)|restored|established|ok|passed|loss|installed
      |continuing|loading|reading|parsing|computing|training|starting|ready|built|generated|created|parsed|validated
      |merged|aligned|extracted|copied|re-?submitted)\b | \btook\ \d
    | \d\ ?%(?!\w) | (?<![\w/])\d++(?:/|\ of\ )\d++(?![\w/])"""
)
# Words that rule progress out, since a program also prints "done" and counts while it fails or cleans up.
_NOT_PROGRESS = re.compile(
    r"""(?ix) error|exception|fail|fatal|abort|kill|terminat|cancel|exit|shut|clean|stop|signal|traceback|warn|unable
    | cannot|could\ not|\bnot\b|retry|attempt|elapsed|usage|\bused\b|memory|\bcpu|/dev/|status|\btry\b|please|://
    | \bat\ \S+:\d|checkpoint|\blogs?\b|connecting|resolving|\.\.\.\ done|^done\W*$
    | (?:job|task|run|workflow|pipeline)\W[\w ]{0,12}(?:finished|completed?|done)"""
)
_ROW_OF_NUMBERS = re.compile(r"[\s,|]*+(?:[-+]?\d[\d.]*+(?:[eED][-+]?\d++)?(?:[\s,|]++|$))++")
_MISSING_FILE = re.compile(r"(?i)no such file|file ?not ?found|cannot stat|does not exist")
_OBJECTION = re.compile(
    r"(?i)\b(?:no|not|bad|wrong|missing|must|too|unknown|unexpected|unsupported|illegal|expected|empty|requires?d?"
    r"|mismatch|corrupt(?:ed)?|truncated|giving up)\b|n't\b"
)
# A line that tells what a program is doing, or gives a path, a version, a time, a setting or a command.
_NARRATION = re.compile(r"(?i)^\W*+(?:(?!some|no|every)[a-z]{3,}ing|started)\b|[/=$>]|\d[.:]\d")
# A line whose message is in the next: a bare "*** ERROR ***", or MATLAB's, which names only the function.
_ERROR_HEADING = re.compile(r"(?i:\W*+(?:(?:[a-z]++ )?error(?: message)?\W*+)++)|Error using ++\S++(?: \(line \d++\))?")
_EXCEPTION = re.compile(
    r"(?:^|: |\" )(?:[\w$]++(?:\.|::))*+[A-Z][\w$]*(?:Error|Exception|Fault|Failure)\b(?::|$| \()"
    r"|^(?:Exception|Error in .*):|^panic: |panicked at|what\(\):"
)
# A word such as "error" or "cannot", unless it is part of a name, of a term such as "error rate", or of "0 failed".
_COMPLAINT = re.compile(
    r"(?i)(?<![\w/.=-])(?:error|fatal|failed|failure|exception|panic|abort(?:ed|ing)?|cannot|can't|unable to|could not"
    r"|couldn't|invalid|critical|severe)(?![\w/=-]|\.\w|\W{1,2}(?:0|none|null)\b(?![.:]))(?!: -;)"
    r"(?<!\b0 failed)(?<!no error)"
    r"(?![ :=]{1,4}+-?\d++\.\d++(?:e[-+]?\d++)?%?(?:$|[,;]))"  # A measure, as in "test error: 0.25".
    r"(?! (?:messages|rates?|bars?|estimates?|correction|handling|tolerance)\b)"
)
# Every match of _EXCEPTION or _COMPLAINT holds one of these. "fa" stands for fail, fatal and fault.
_TROUBLE_FRAGMENTS = "error fa exception panic abort cannot can't unable could invalid critical severe what()".split()  # noqa: SIM905
_CHAIN_LINK = re.compile(
    r"During handling of the above|The above exception was|Caused by\b|Suppressed:|\[cause\]|--->? "
    r"|Original Traceback|-- Process \d+ terminated with"
)
# What `docker run` prints as it fetches an image.
_PULL_START = "Unable to find image '"
_PULL_PROGRESS = re.compile(r"[0-9a-f]{12}: |\S++ Pulling from |Digest: sha256:")
_PULL_END = ("Status: Downloaded newer image for ", "Status: Image is up to date for ")


def clean(log: str) -> str:
    """Return the end of a log without escape codes or control characters. Each redraw of a progress bar is a line."""
    text = log[-LOG_END_BYTES:]
    if "\x1b" in text or "\x9b" in text:
        text = _ESCAPE_CODE.sub("", text)
    return _REPLACED_BY_SPACE.sub(" ", text).replace("\r\n", "\n").replace("\r", "\n")


def without_image_pulls(text: str) -> str:
    """Return a log without Docker's reports of the pulls that succeeded, each of which begins like a failure."""
    if _PULL_START not in text:
        return text
    kept: list[str] = []
    pull_start = None
    for line in text.split("\n"):
        message = message_of(line)
        kept.append(line)
        if message.startswith(_PULL_START):
            pull_start = len(kept) - 1
        elif pull_start is not None and not _PULL_PROGRESS.match(message):
            if message.startswith(_PULL_END):
                del kept[pull_start:]
            pull_start = None
    return "\n".join(kept)


def split_lines(text: str) -> list[str]:
    """Return the lines that are not blank. A very long one is cut into overlapping pieces, to bound every search."""
    lines = [line for line in text.split("\n") if line and not line.isspace()]
    if max(map(len, lines), default=0) <= _MAX_LINE_WIDTH:
        return lines
    pieces = []
    for line in lines:
        for start in range(0, max(len(line) - _PIECE_OVERLAP, 1), _MAX_LINE_WIDTH - _PIECE_OVERLAP):
            pieces.append(line[start : start + _MAX_LINE_WIDTH])
    return [piece for piece in pieces if not piece.isspace()]


def mask_line(line: str, text: str, environments: Environments, end: int | None = None) -> str:
    """Mask the secrets in `line[:end]`. The line may be a piece of a longer one in `text`, cut through a secret."""
    start = text.rfind(line)
    return mask_part(text, start, start + len(line[:end]), *environments)


@lru_cache(maxsize=_LINES_CACHED)
def message_start(line: str) -> int:
    """Return the position in a line at which its stamps end."""
    stamps = _STAMPS.match(line)
    return stamps.end() if stamps else 0


def message_of(line: str) -> str:
    """Return a line without the stamps, such as a time and a level, that loggers and launchers put before it."""
    return line[message_start(line) :].rstrip()


def rank_of(line: str) -> str | None:
    """Return the mark that says which of a parallel job's processes wrote the line, if it has one."""
    mark = re.match(_RANK, line.lstrip())
    return mark[0] if mark else None


def shorten(text: str, width: int = _MAX_QUOTE_WIDTH) -> str:
    """Return the text as one short line that is safe to print."""
    line = printable(" ".join(clean(text[:_MAX_WIDTH_CLEANED]).split()))
    return line if len(line) <= width else line[: width - len("...")] + "..."


def quote(line: str, position: int = 0) -> str:
    """Return the part of a line that is worth showing, which includes `position`. Of JSON, that is the message."""
    start = message_start(line)
    if line.startswith('{"', start):
        for field in _JSON_MESSAGE.finditer(line):
            field_start, field_end = field.span(1)
            if field_start <= position < field_end or position < field_start < position + _MAX_QUOTE_WIDTH:
                return quote(field[1].lstrip("{"), position - field_start)
    if position - start > _MAX_QUOTE_WIDTH - _MIN_QUOTED_AFTER:
        return shorten("..." + line[position - _QUOTED_BEFORE :])
    return shorten(line[start:]) or shorten(line)


def is_warning(lines: list[str], index: int) -> bool:
    """Tell whether a line is less than an error, going by the first log level that it names or by the lines before."""
    line = lines[index]
    if line.startswith(_IGNORED_TRACEBACK) or _ASIDE.match(line):
        return True
    level = _LEVEL.search(line, 0, _LEVEL_WITHIN)
    if level and level["mild"]:
        if "INFO" not in level[0]:
            return True
        # Runners pass on a child's errors as their own INFO.
        return not (is_exception(line) or message_of(line).startswith(("ERROR", "Error")))
    if index and _WARNING_FOLLOWS.match(message_of(lines[index - 1])):
        return True
    if index and line.startswith("  ") and _PYTHON_WARNING.match(lines[index - 1]):  # It is the warning's source line.
        return True
    return ends_ignored_traceback(lines, index) or _continues_debug_record(lines, index)


def is_routine_record(line: str) -> bool:
    """Tell whether a line is a DEBUG record, or an INFO record with no word of complaint."""
    level = _LEVEL.search(line, 0, _LEVEL_WITHIN)
    if not level or is_exception(line):
        return False
    return level[0] == "DEBUG" or (level[0] == "INFO" and find_complaint(line) is None)


def _continues_debug_record(lines: list[str], index: int) -> bool:
    """Tell whether a line is an indented part of a DEBUG record, whose level it then shares."""
    for earlier in range(index, max(index - _MAX_RECORD_LINES, -1), -1):
        if not lines[earlier].startswith(" "):
            level = _LEVEL.search(lines[earlier], 0, _LEVEL_WITHIN)
            return bool(level and level[0] == "DEBUG")
    return False


def _line_before_traceback(lines: list[str], index: int) -> str:
    """Return the line that introduces the Python traceback which this line ends, or nothing if it ends none."""
    for earlier in range(index - 1, max(index - _MAX_TRACEBACK_LINES, 0), -1):
        if lines[earlier].startswith("Traceback"):
            return lines[earlier - 1]
        if not lines[earlier].startswith(" "):
            break
    return ""


def ends_ignored_traceback(lines: list[str], index: int) -> bool:
    """Tell whether a line ends a traceback that Python prints before it goes on, such as one from a destructor."""
    return _line_before_traceback(lines, index).startswith(_IGNORED_TRACEBACK)


def ends_background_traceback(lines: list[str], index: int) -> bool:
    """Tell whether a line ends the traceback of one of a Python program's other threads or worker processes."""
    return _line_before_traceback(lines, index).startswith(("Exception in thread", "Process "))


def is_set_up(line: str) -> bool:
    """Tell whether a line comes from a step of setting up, such as `module load`, whose failure seldom stops a job."""
    return bool(_SET_UP.match(message_of(line)))


def is_normal_end(line: str) -> bool:
    """Tell whether a line says only that the script has reached its end, as "Done." does."""
    return bool(_NORMAL_END.match(message_of(line)))


def announces_shutdown(line: str) -> bool:
    """Tell whether a line says that a program is shutting down."""
    return bool(_SHUTDOWN.search(line))


def is_retrying(line: str) -> bool:
    """Tell whether a line says that the program will try again."""
    return bool(_RETRYING.search(line)) and not _GIVING_UP.search(line)


def is_carrying_on(line: str) -> bool:
    """Tell whether a line says that the program gets round a problem, as "falling back to" and "skipping" do."""
    return bool(_CARRYING_ON.search(line))


def reports_lost_work(line: str) -> bool:
    """Tell whether a warning speaks of work that died, and not just of a risk."""
    return is_exception(line) or bool(_LOST_WORK.search(line))


def is_progress(line: str) -> bool:
    """Tell whether a line shows the program at work, as "epoch 3" and "wrote 40 files" do."""
    message = message_of(line)
    if _RECOVERY.search(message) and not _COMPLAINT.search(message):
        return True
    return bool(_PROGRESS.search(message)) and not _NOT_PROGRESS.search(message)


def ends_table_of_results(lines: list[str], index: int) -> bool:
    """Tell whether a line is the last of many that hold only numbers, which is how a simulation shows progress."""
    start = index + 1 - _MIN_ROWS_OF_RESULTS
    return start >= 0 and all(map(_ROW_OF_NUMBERS.fullmatch, reversed(lines[start : index + 1])))


def reports_missing_file(line: str) -> bool:
    """Tell whether a line says that a file is not there."""
    return bool(_MISSING_FILE.search(line))


def is_objection(line: str) -> bool:
    """Tell whether a line finds fault without a word such as "error", as "too few fields" does."""
    return bool(_OBJECTION.search(line))


def is_narration(line: str) -> bool:
    """Tell whether a line reads like a program's account of its work, as "Connecting to db" and "tool 1.2" do."""
    return bool(_NARRATION.search(message_of(line)))


def is_error_heading(line: str) -> bool:
    """Tell whether a line only announces an error, whose message is in the next."""
    return bool(_ERROR_HEADING.fullmatch(message_of(line)))


def is_exception(line: str) -> bool:
    """Tell whether a line names an exception or a panic, in any of the common languages."""
    return bool(_EXCEPTION.search(message_of(line), 0, _EXCEPTION_WITHIN))


def find_complaint(line: str) -> int | None:
    """Return the position of the first word such as "error", "failed" or "cannot", if there is one."""
    complaint = _COMPLAINT.search(line)
    return complaint.start() if complaint else None


def is_chain_link(line: str) -> bool:
    """Tell whether a line joins two exceptions of one chain, as "Caused by" does."""
    return bool(_CHAIN_LINK.match(message_of(line)))


def may_be_trouble(lowered: str) -> bool:
    """Tell quickly whether a lower-case line could be an exception or a complaint, to spare most the slow tests."""
    return any(map(lowered.__contains__, _TROUBLE_FRAGMENTS))
