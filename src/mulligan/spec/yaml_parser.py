"""Parsing YAML and JSON into a tree of nodes, with advice for the usual mistakes of syntax.

The tree is built from the events of PyYAML's parser. That keeps `no` and `010` as typed, and takes a quarter of the
memory of PyYAML's own tree.
"""

import re
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import yaml
from msgspec import Struct

from mulligan.model.errors import InputError, input_error, input_warning
from mulligan.model.text import did_you_mean, quoted
from mulligan.spec import limits, yaml_slips
from mulligan.spec.files import line_at
from mulligan.spec.nodes import NodeValue, YamlNode

_NULLS = ("", "~", "null")
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq", "merge")}
_NOT_A_COMMENT = "A comment starts with #, not //."
_TOO_DEEP = f"this is nested deeper than the limit of {limits.NESTING} levels. Flatten it."
_QUOTE_IT = "put the whole value in quotes, or write it under `|`"
# What JSON allows in a string and YAML does not: surrogate pairs, and some raw characters.
_JSON_ONLY = r"\\\\|\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})|([\x7f-\x9f\u2028\u2029])"


def parse_document(text: str, file: str, warnings: list[str]) -> YamlNode:
    """Return the root of the one YAML or JSON document in the text, and warn of commands that it cuts or joins."""
    if text.lstrip().startswith("//"):
        raise input_error(_NOT_A_COMMENT, file, line_at(text, text.index("//")))
    is_json = re.match(r'\s*\{\s*"', text)
    if is_json:
        text = re.sub(_JSON_ONLY, _as_yaml_escape, text).strip("\t")
    try:
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)(text)
        return _TreeBuilder(iter(loader.get_event, None), text, file, warnings).build()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None
    except yaml.reader.ReaderError as error:
        character = chr(error.character)
        message = f"this line has the control character {character!a}. Remove it."
        raise input_error(message, file, line_at(text, text.find(character))) from None


def _as_yaml_escape(match: re.Match[str]) -> str:
    """Rewrite a match of `_JSON_ONLY` as YAML writes it. An escaped backslash stays as it is."""
    character = bytes.fromhex(match[1] + match[2]).decode("utf-16-be") if match[1] else match[3]
    return f"\\U{ord(character):08x}" if character else match[0]


class _Anchor(Struct, frozen=True):
    """A value that `&name` marks, with what each alias of it adds to the size of the document."""

    node: YamlNode
    values: int
    levels: int


class _TreeBuilder:
    """Builds nodes from a parser's events.

    It counts values and levels as if every alias were written out, since a small file of aliases can stand for a tree
    that is too large to walk.
    """

    def __init__(self, events: Iterator[Any], text: str, file: str, warnings: list[str]) -> None:
        self._events = events
        self._text = text
        self._warnings = warnings
        self._file = file
        self._anchors: dict[str, _Anchor] = {}
        self._values = 0
        self._deepest = 0

    def build(self) -> YamlNode:
        """Return the root of the document. Empty documents around it are ignored."""
        root = YamlNode(None, "the file", self._file, 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._read_node(event, root.key, _line_of(event), 0)
                if node.value and root.value:
                    raise node.error("a second document starts here. Remove the `---` above it.")
                root = node if node.value else root
        return root

    def _read_node(self, event: Any, key: str, line: int, depth: int) -> YamlNode:
        """Read the value that starts with this event. Follow it if it is an alias, and keep it if it has an anchor."""
        if event.anchor is None:
            return YamlNode(self._read_value(event, key, depth), key, self._file, line)
        if type(event) is yaml.AliasEvent:
            return YamlNode(self._follow_alias(event, depth).value, key, self._file, line)
        values_before = self._values
        deepest_before = self._deepest
        self._deepest = depth
        node = YamlNode(self._read_value(event, key, depth), key, self._file, line)
        self._anchors[event.anchor] = _Anchor(node, self._values - values_before, self._deepest - depth)
        self._deepest = max(deepest_before, self._deepest)
        return node

    def _read_value(self, event: Any, key: str, depth: int) -> NodeValue:
        if event.tag is not None and event.tag not in _STANDARD_TAGS:
            raise self._error(f"YAML reads {quoted(event.tag)} as a tag. If it is text, {_QUOTE_IT}.", event)
        if type(event) is yaml.ScalarEvent:
            if key in yaml_slips.COMMAND_KEYS and event.value:
                self._check_command(event)
            return self._read_text(event)
        self._count(1, depth + 1, event)
        if type(event) is yaml.MappingStartEvent:
            return self._read_mapping(depth + 1)
        return self._read_list(key, depth + 1)

    def _read_text(self, event: Any) -> str:
        text: str = event.value
        self._values += 1 + len(text) // limits.CHARACTERS_PER_VALUE
        if "\0" in text:
            raise self._error("this text has a NUL character, which no command can be given. Remove it.", event)
        return text

    def _check_command(self, event: Any) -> None:
        """Warn if a `#` has cut a command short, or if the lack of a `|` has joined its lines."""
        start = event.start_mark
        end = event.end_mark
        slips: list[str] = []
        if event.style == ">":
            slips += yaml_slips.joined_commands(self._lines[start.line + 1 : end.line + bool(end.column)], False)
        elif not event.style and end.line > start.line:
            first, *others = self._lines[start.line : end.line + 1]
            is_aligned = len(others[0]) - len(others[0].lstrip()) == start.column
            slips += yaml_slips.joined_commands([first[start.column :], *others], is_aligned)
        if not event.style and self._has_comments:
            slips += yaml_slips.cut_command(
                event.value, self._lines[end.line][end.column : end.column + limits.NAME_LENGTH]
            )
        self._warnings += (input_warning(slip, self._file, _line_of(event)) for slip in slips)

    @cached_property
    def _lines(self) -> list[str]:
        return re.split("\r\n|[\r\n\x85\u2028\u2029]", self._text)

    @cached_property
    def _has_comments(self) -> bool:
        return "#" in self._text

    def _read_list(self, key: str, depth: int) -> list[YamlNode]:
        items = []
        for event in self._events:
            if type(event) is yaml.SequenceEndEvent:
                break
            items.append(self._read_node(event, key, _line_of(event), depth))
            self._count(0, depth, event)
        return items

    def _read_mapping(self, depth: int) -> dict[str, YamlNode]:
        """Read a mapping up to its end. Its own keys win over those that `<<` merges in, where the first one wins."""
        own: dict[str, YamlNode] = {}
        inherited: dict[str, YamlNode] = {}
        for key_event in self._events:
            if type(key_event) is yaml.MappingEndEvent:
                break
            key = self._read_key(key_event, depth)
            value_event = next(self._events)
            node = self._read_node(value_event, key, _line_of(key_event), depth)
            if key == "<<" and not getattr(key_event, "style", None):
                _merge_into(inherited, node)
            elif key in own:
                raise node.error(f"{quoted(key)} is already on line {own[key].line}. Rename or remove one of them.")
            elif node.value in _NULLS and _is_unquoted(value_event):
                own[key] = node.with_value(None)
            else:
                own[key] = node
        return inherited | own if inherited else own

    def _read_key(self, event: Any, depth: int) -> str:
        if type(event) is yaml.ScalarEvent and event.anchor is None:
            return sys.intern(self._read_text(event))  # A generated file repeats the same keys for every job.
        key = self._read_node(event, "", 0, depth).value
        if not isinstance(key, str):
            raise self._error(f"a key must be text. If these brackets are part of a value, {_QUOTE_IT}.", event)
        return key

    def _follow_alias(self, event: Any, depth: int) -> YamlNode:
        anchor = self._anchors.get(event.anchor)
        if anchor is None:
            advice = did_you_mean(event.anchor, self._anchors) or f" If it is text, {_QUOTE_IT}."
            raise self._error(f"*{event.anchor} refers to no anchor that is complete above it.{advice}", event)
        self._count(anchor.values, depth + anchor.levels, event)
        return anchor.node

    def _count(self, values: int, depth: int, event: Any) -> None:
        """Add values at some depth to the size of the document, and refuse it if it passes a limit."""
        self._values += values
        if depth > self._deepest:
            self._deepest = depth
        if depth > limits.NESTING:
            raise self._error(_TOO_DEEP, event)
        if self._values > limits.VALUES:
            message = f"with its aliases written out, the file passes the limit of {limits.VALUES:,} values here."
            raise self._error(f"{message} Use `defaults` or a table.", event)

    def _error(self, message: str, event: Any) -> InputError:
        return input_error(message, self._file, _line_of(event))


def _line_of(event: Any) -> int:
    line: int = event.start_mark.line + 1
    return line


def _is_unquoted(event: Any) -> bool:
    return type(event) is yaml.ScalarEvent and not event.style and event.tag is None


def _merge_into(inherited: dict[str, YamlNode], sources: YamlNode) -> None:
    for source in sources.items():
        for key, node in source.mapping("*anchor").items():
            inherited.setdefault(key, node)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> InputError:
    """Turn PyYAML's error into one that names the line at fault and the likely fix."""
    problem = error.problem or ""
    lines = re.split(r"\r|\n", text.rstrip())
    opening_line = error.context_mark.line + 1 if error.context_mark else 0
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    # The parser notices these mistakes only when it runs into whatever comes next.
    if opening_line and (line > len(lines) or "end of stream" in problem or "expected ':'" in problem):
        line = opening_line
    line = min(line, len(lines))
    if "nesting depth" in problem:
        return input_error(_TOO_DEEP, file, line)
    line_above = next((above for above in reversed(lines[: line - 1]) if above.strip()), "")
    advice = _syntax_advice(problem, lines[line - 1], line_above, opening_line)
    return input_error(f"this is not valid YAML ({problem}). {advice}", file, line)


def _syntax_advice(problem: str, line: str, line_above: str, opening_line: int) -> str:
    """Return the likely fix for a syntax error. The line above matters too, since a slip often shows a line late."""
    if re.match(r" *\t", line):
        return "Indent with spaces, not tabs."
    if "\xa0" in line + line_above:
        return "This line or the one above has a no-break space: type it again with plain spaces."
    if any(text.lstrip().startswith("//") for text in (line, line_above)):
        return _NOT_A_COMMENT
    if "end of stream" in problem:
        return "Close the quote that opens here."
    if "escape" in problem or "hexdecimal" in problem:  # PyYAML spells it so.
        return "Inside double quotes a backslash is an escape: use single quotes."
    if "expected ','" in problem:
        advice = f"Close the bracket opened on line {opening_line}"
        return f"{advice}, and put quotes around any item that has {{ }} or a colon."
    if "expected ':'" in problem:
        return "Write `key: value`, with a space after the colon."
    return f"Check the indentation. If a value has `: ` in it or starts with a quote or a bracket, {_QUOTE_IT}."
