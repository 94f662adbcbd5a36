"""Tables that are saved as JSON Lines, or as one JSON array of objects."""

import json
import re
from collections.abc import Iterator
from typing import Any

from mulligan.model.errors import input_error
from mulligan.model.text import quoted
from mulligan.spec import limits
from mulligan.spec.tables.table import Record

_BETWEEN_OBJECTS = re.compile(r"[\s,]*+")
_TOO_DEEP = f"this row is nested deeper than the limit of {limits.NESTING} levels. Flatten it."
_TOO_LONG = f"this row is over the limit of {limits.LINE_LENGTH:,} characters. Put its long values in files."


class _JsonNumber(str):
    """A JSON number, kept as written, since 1e5 and 3.10 would not survive being a float."""


def json_records(text: str, file: str) -> Iterator[Record]:
    """Yield the objects of JSON Lines, or of one array of objects, each with its line."""
    decoder = json.JSONDecoder(
        parse_int=_JsonNumber, parse_float=_JsonNumber, parse_constant=_JsonNumber, object_pairs_hook=_unique_keys
    )
    text = text.replace("\r", "\n").rstrip()
    is_array = text.lstrip().startswith("[") and text.endswith("]")
    position = text.index("[") + 1 if is_array else 0
    end = len(text) - 1 if is_array else len(text)
    line = 1
    start = 0
    # The decoder sees only a window of the text, so that a huge row is refused before it has been parsed.
    offset = 0
    window = text[: 2 * limits.LINE_LENGTH]
    while (gap := _BETWEEN_OBJECTS.match(text, position)) and gap.end() < end:
        line += text.count("\n", start, gap.end())
        start = gap.end()
        if start - offset > limits.LINE_LENGTH:
            offset = start
            window = text[offset : offset + 2 * limits.LINE_LENGTH]
        try:
            value, position = decoder.raw_decode(window, start - offset)
            position += offset
            if position - start > limits.LINE_LENGTH:
                raise ValueError(_TOO_LONG)
            record = _as_record(value)
        except json.JSONDecodeError as error:
            reached = len(window) if error.msg.startswith("Unterminated") else error.pos
            if offset + reached - start >= limits.LINE_LENGTH:
                raise input_error(_TOO_LONG, file, line) from None
            raise input_error(f"this is not valid JSON ({error.msg}). Write one object a line.", file, line) from None
        except RecursionError:
            raise input_error(_TOO_DEEP, file, line) from None
        except ValueError as error:
            raise input_error(str(error), file, line) from None
        yield line, record


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict of a JSON object's pairs, or raise ValueError if a key is repeated."""
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"this row has {quoted(key)} twice. Remove one of them.")
        record[key] = value
    return record


def _as_record(value: Any) -> dict[str, str]:
    """Return a JSON object with its values as text, or raise ValueError for any other JSON value."""
    if not isinstance(value, dict):
        raise ValueError('each row must be a JSON object, such as {"sample": "a"}.')
    return {key: _as_cell(field) for key, field in value.items()}


def _as_cell(value: Any) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, str) else _as_json(value, 1)


def _as_json(value: Any, depth: int) -> str:
    """Write a nested value as compact JSON. `json.dumps` alone would put quotes around each `_JsonNumber`."""
    if depth > limits.NESTING:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, dict):
        return "{" + ",".join(f"{_as_json(key, 0)}:{_as_json(item, depth + 1)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_as_json(item, depth + 1) for item in value) + "]"
    return value if isinstance(value, _JsonNumber) else json.dumps(value, ensure_ascii=False)
