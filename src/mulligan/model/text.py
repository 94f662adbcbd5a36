"""Preparing text for people to read: wording the parts of a message, and masking secrets.

A secret is known by its form, such as the password in a URL, or because it is the value of a variable with a name
such as API_TOKEN. Every pattern for secrets stays within one line, and takes time in proportion to that line's length.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

# Control characters, the marks that reorder text, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_QUOTE_LENGTH = 80
_MAX_LISTED = 24
# These two bound the time that a suggestion takes.
_MAX_CANDIDATES = 5000
_MAX_COMPARED_LENGTH = 200

_HALF_A_CENT = 0.005

COLUMN_GAP = "  "
MASK = "***"

_Span = tuple[int, int]

_MIN_SECRET_LENGTH = 4  # A shorter value would be found in any text.
_MIN_EMBEDDED_LENGTH = 8  # A shorter value is masked only where it is a whole word.
_MAX_SECRET_LENGTH = 32 * 1024  # This is how far beyond a part of a line `mask_part` looks.
_MAX_COUNT_DIGITS = 4  # A number this short is a count, as in MAX_TOKEN=4096.
_SWITCHES = frozenset({"true", "false", "none", "null", "unset", "enabled", "disabled", "required"})
_DIGEST_BYTES = 6
_DIRECTORY_VARIABLES = ("PWD", "OLDPWD")

# The patterns are compiled on first use, so that importing this module costs nothing.
_PASSWORD_NAME = r"(?i)password|passwd|passphrase|(?<![a-z])pwd$|[_.-](?:pass|pw)$"
_TOKEN_NAME = r"(?i)secret(?!ar)|token(?![a-z])|webhook|^pass$|^(?:bw|op)_session"
_KEY_NAME = r"(?i)(?:[_.-]|api|access|account|private)key(?:_?\d+)?$|credentials?$|_(?:pat|auth)$|(?-i:_KEY_)"
_HARMLESS_NAME = r"(?i)[_.-](?:file|path|dir|name|type|length|limit|count|stdin)$"
_PATH = r"(?:~|\.{0,2})/[^+=]*"
_WORD = r"[A-Z]?[a-z]{1,15}+(?![\w+/=~-]|\.\w)"
# Where one of these follows "Bearer" or "password:", the line is a sentence.
_PROSE = (
    r"(?i:a|access|auth[a-z]*|cannot|connection|could|error|expired|failed|field|format|header|in|incorrect|invalid|is"
    r"|missing|must|no|not|or|permission|realm|required|scheme|terminal|the|tokens?|value|was)(?:=|\W?(?!\S))"
)

# In each of these, the first group is the secret.
_FORMS = (
    # The password in a URL, which may itself hold a slash or an at sign. A port or an image's tag is not one.
    r"""://[^\s/:"\[]*+:(?!\d{1,5}+/)((?:(?!://)[^\s"])+)@(?!sha256:)""",
    r"https?://([\w-]{20,}+)(?::[^\s@/]*+)?@",  # A token in place of the user's name.
    r":([^\s:@]++)@tcp\(",
    r"""(?<![\w-])(?:-u|--user)[ ='",]{1,4}+[^\s:'"]{1,100}+:(?!\d++(?!\S))([^\s'"]++)""",
    r"""(?i)authorization\\?["']?[:=,] ?b?\\?["']?(?:bearer|basic|token|apikey|negotiate) ++([^\s'",\\]++)""",
    rf"""\b(?i:authorization)\\?["']?[:=] ?\\?["']?(?!{_WORD})([\w.~+/=-]{{16,}}+)""",
    rf"\b(?i:bearer) ++(?!{_PROSE})([\w.~+/=-]{{4,}}+)",
    rf"\bBasic ++(?!{_WORD})([A-Za-z0-9+/]{{8,}}+=*+)",
    r"""(?i)\bcookie["']?: ?["']?[\w.-]++=([^'"\n]++)""",
    r"""(?i)(?:[?&;](?:key|awsaccesskeyid|hmac)|\b(?:sig(?!=\d\d?\b)|signature|credential))=([^\s&'"<>)]++)""",
    r"(?i)<(?:password|secret|token)>([^<\n]++)</",
    r"""\b(?:mysql\w*+|mariadb|sshpass)(?: [^\s]{1,200}+){0,10}? -p'?([^\s']++)""",
    r"hooks\.slack\.com/services/([\w/]++)",
    # Tokens that their issuers mark with a prefix, and JSON web tokens.
    r"(?<![\w-])((?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|ya29\.|AIza)[\w.-]{20,}+)",
    r"(?<![\w-])((?:hf_|dapi|sk-(?:proj-|ant-[\w-]{6})?)[A-Za-z0-9]{30}[\w-]*+|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+)",
)
# A private key in PEM form. It is the one secret that takes several lines, and each may have a prefix.
_PRIVATE_KEY = (
    rf"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----\s*((?:(?!\s?-----).){{1,{_MAX_SECRET_LENGTH}}}+)\s?-----END"
)
# What comes before the value in `name=value`, `"name": "value"` and `--name value`.
_LABEL = r"""(?x) (?<![\w.-]) (?P<name>[\w.-]++) (?:\\?["'])?+
    (?P<sign> [ \t]*+ (?:=>?+|:) (?![=:]) | ,?[ ](?![ "']*+-) ) [ \t]*+"""
_VALUE = r"""(?x) b?"(?P<double>(?:\\.|[^"\\\n])*+) | b?'(?P<single>(?:\\.|[^'\\\n])*+)
    | \\"(?P<escaped>(?:(?!\\").)*+)
    | (?P<bare>(?: (?! [&,][\w.-]{1,40}+= | ;[\w.\ -]{1,40}+= | [,;)}\]'"]{1,4}+(?!\S) | ["'], ) \S )*+)"""


def printable(text: str) -> str:
    """Spell out, as escapes, the characters that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clipped(text: str, max_length: int) -> str:
    """Replace the middle of a long text with `...`."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}...{text[-max_length // 2 :]}"


def quoted(text: str) -> str:
    """Put the user's text in quotes for a message, shortened if it is long."""
    return f'"{clipped(text, _MAX_QUOTE_LENGTH)}"'


def listed(words: Iterable[str]) -> str:
    """Join words with commas for a message, leaving out all but the first few."""
    first = [clipped(word, _MAX_QUOTE_LENGTH) for word in islice(words, _MAX_LISTED + 1)]
    if len(first) > _MAX_LISTED:
        first[-1] = "..."
    return ", ".join(first)


def align_columns(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = "  ") -> Iterator[str]:
    """Yield a table's lines, without the columns that are empty throughout. Those in `right` are aligned right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(screen_width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = []
        for position, (cell, width) in enumerate(zip(row, widths, strict=True)):
            if width:
                padding = " " * (width - screen_width(cell))
                padded.append(padding + cell if position in right else cell + padding)
        yield indent + COLUMN_GAP.join(padded)


def screen_width(text: str) -> int:
    """Return how many columns of a terminal a printable text takes. A Chinese character takes two, an accent none."""
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text if not combining(character))


def format_money(dollars: float) -> str:
    """Write an amount to the cent, without rounding a small one to nothing."""
    return f"${dollars:,.2f}" if dollars >= _HALF_A_CENT or not dollars else "under $0.01"


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    """Write a count with its noun, such as "2 jobs". `nouns` gives a plural that is not made by adding an s."""
    word = noun if count == 1 else nouns or f"{noun}s"
    return f"{count:,} {word}"


def closest(word: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate of which the word is most likely a misspelling, or None if none is close."""
    from difflib import get_close_matches

    by_lower_case = {candidate.lower(): candidate for candidate in islice(candidates, _MAX_CANDIDATES)}
    matches = get_close_matches(word.lower()[:_MAX_COMPARED_LENGTH], by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """Return a sentence to append to a message that offers the closest candidate, or "" if none is close."""
    match = closest(word, candidates)
    return f' Did you mean "{match}"?' if match else ""


def suggestion(word: str, choices: Collection[str], nouns: str) -> str:
    """Return a sentence to append to a message that offers the closest choice, or else lists them all."""
    if not choices:
        return ""
    return did_you_mean(word, choices) or f" The {nouns} are: {listed(choices)}."


def mask(text: str, *environments: Mapping[str, str]) -> str:
    """Replace each secret in the text with `***`. The environments are the variables that its writer could read.

    Call it before shortening the text, since half of a secret cannot be recognised.
    """
    return mask_part(text, 0, len(text), *environments)


def mask_part(text: str, start: int, end: int, *environments: Mapping[str, str]) -> str:
    """Return `text[start:end]` with its secrets masked, including any that begin or end outside it."""
    earliest = max(0, start - _MAX_SECRET_LENGTH)
    offset = max(text.rfind("\n", 0, start) + 1, earliest)
    lines = text[offset:end] + text[end : end + _MAX_SECRET_LENGTH].partition("\n")[0]
    values = {value for variables in environments for value in secret_values(variables)}
    spans = list(_spans_by_form(lines))
    for value in values:
        spans += _spans_of(value, lines)
    keys = _spans_of_private_keys(text, earliest, end + _MAX_SECRET_LENGTH)
    spans += ((max(0, first - offset), last - offset) for first, last in keys)
    position = start - offset
    end -= offset
    parts: list[str] = []
    for first, last in sorted(spans):
        if first < end and last > position:
            if first > position or not parts:
                parts += [lines[position:first], MASK]
            position = last
    return "".join([*parts, lines[position:end]])


def mask_document(document: Any, *environments: Mapping[str, str]) -> Any:
    """Mask the secrets in each string of a JSON document.

    The document may itself name secrets, as in `{"API_TOKEN": "..."}` and `{"name": "API_TOKEN", "value": "..."}`.
    """
    own = [{name: value} for name, value in _named_values(document)]
    with_secrets = [*environments, *filter(secret_values, own)]

    def masked(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: masked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [masked(item) for item in value]
        return mask(value, *with_secrets) if isinstance(value, str) else value

    return masked(document)


def _named_values(document: Any) -> Iterator[tuple[str, str]]:
    """Yield each string in a JSON document that has a name, with that name."""
    if isinstance(document, Mapping):
        if isinstance(document.get("name"), str) and isinstance(document.get("value"), str):
            yield document["name"], document["value"]
        for name, value in document.items():
            if isinstance(value, str):
                yield str(name), value
            else:
                yield from _named_values(value)
    elif isinstance(document, list | tuple):
        for item in document:
            yield from _named_values(item)


def secret_values(variables: Mapping[str, str]) -> frozenset[str]:
    """Return each way of writing each secret that these variables hold."""
    return _secret_values(tuple(variables.items()))


def mask_name(name: str) -> str:
    """Mask a job's name if it holds a URL, as it does where a table's rows are signed addresses."""
    return mask(name) if "://" in name else name


def public_name(name: str) -> str:
    """Return the name under which the row `TABLE/KEY` is stored and shown, with any secret in its key masked.

    A digest keeps apart the keys that differ only in a secret.
    """
    if "@" not in name and "=" not in name and "hooks.slack" not in name:  # Masking is slow for a large table.
        return name
    table, _, key = name.partition("/")
    masked = mask(key)
    if masked == key:
        return name
    from hashlib import blake2b

    digest = blake2b(key.encode(errors="replace"), digest_size=_DIGEST_BYTES).hexdigest()
    return f"{table}/{digest}:{masked}"


def _spans_by_form(text: str) -> Iterator[_Span]:
    """Yield the start and end of each secret that is known by its form, or by the label before it."""
    for form in _FORMS:
        yield from (found.span(1) for found in re.finditer(form, text))
    position = 0
    while label := re.compile(_LABEL).search(text, position):
        position = label.end()
        is_label = label["sign"].strip(", ") or label["name"].startswith("--")
        if is_label and _is_secret_name(label["name"]):
            value = re.compile(_VALUE).match(text, position)
            assert value
            assert value.lastgroup
            position = value.end()
            if _is_labelled_secret(label, value[value.lastgroup], value.lastgroup != "bare"):
                yield value.span(value.lastgroup)


def _spans_of_private_keys(text: str, start: int, end: int) -> Iterator[_Span]:
    if text.find("PRIVATE KEY", start, end) >= 0:  # Most texts have none, and this is far quicker than the pattern.
        yield from (found.span(1) for found in re.compile(_PRIVATE_KEY).finditer(text, start, end))


def _is_labelled_secret(label: re.Match[str], value: str, is_quoted: bool) -> bool:
    """Tell `password: hunter2` from prose such as `cannot read the secret: permission denied`."""
    ordinary = _PROSE if re.search(_PASSWORD_NAME, label["name"]) else _WORD
    is_prose = not is_quoted and ":" in label["sign"] and re.match(ordinary, value)
    return not is_prose and _may_be_secret(label["name"], value)


def _is_secret_name(name: str) -> bool:
    """Return True for a name such as API_TOKEN, but not for one such as TOKEN_FILE."""
    is_suggestive = any(re.search(pattern, name) for pattern in (_PASSWORD_NAME, _TOKEN_NAME, _KEY_NAME))
    return is_suggestive and name not in _DIRECTORY_VARIABLES and not re.search(_HARMLESS_NAME, name)


def _may_be_secret(name: str, value: str) -> bool:
    """Rule out the harmless values of a secret's name, as in USE_TOKEN=true and SORT_KEY=date."""
    if value.lower() in _SWITCHES or not any(map(str.isalnum, value)):
        return False
    if re.search(_PASSWORD_NAME, name):
        return True
    if re.search(_TOKEN_NAME, name):
        return not (value.isdigit() and len(value) <= _MAX_COUNT_DIGITS)
    is_plain = len(value) < _MIN_EMBEDDED_LENGTH and (value.isalpha() or value.isdigit())
    return not (is_plain or re.fullmatch(_PATH, value))


@lru_cache(maxsize=16)
def _secret_values(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    """Find the values of secret variables, and the secrets within others, such as the password in DATABASE_URL."""
    secrets: list[str] = []
    for name, value in variables:
        if _is_secret_name(name) and _may_be_secret(name, value.strip()):
            secrets += value.splitlines()
        inner = (value[first:last] for first, last in _spans_by_form(value))
        secrets += (secret for secret in inner if not secret.startswith(("$", "{")))  # Those are references.
    stripped = (secret.strip() for secret in secrets)
    return frozenset(form for secret in stripped if len(secret) >= _MIN_SECRET_LENGTH for form in _spellings(secret))


def _spellings(secret: str) -> set[str]:
    """List the ways in which a program may print a value: as it is, in a URL, or between quotes."""
    from urllib.parse import quote, quote_plus, unquote

    raw = secret.encode(errors="replace")
    escaped = secret.replace("\\", "\\\\")
    quoted = {escaped.replace(mark, f"\\{mark}") for mark in "'\""}
    return {secret, unquote(secret), quote(raw), quote(raw, safe=""), quote_plus(raw), escaped, *quoted}


def _spans_of(value: str, text: str) -> Iterator[_Span]:
    """Find a value in the text. A short one counts only as a whole word."""
    end = 0
    while (start := text.find(value, end)) >= 0:
        end = start + len(value)
        is_inside_a_word = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
        if len(value) >= _MIN_EMBEDDED_LENGTH or not is_inside_a_word:
            yield start, end
