"""Params: values for a whole run, which every job gets as it would a column.

A jobs file declares them under `params:`, with any defaults. A command or an sbatch script takes whichever it is given.
"""

import glob
import re
from collections.abc import Mapping

from mulligan.model.commands import fill, placeholders
from mulligan.model.errors import input_error
from mulligan.model.settings import TEXT, any_of, named_values_schema
from mulligan.model.text import quoted, suggestion
from mulligan.spec.files import PlainPath
from mulligan.spec.nodes import YamlNode
from mulligan.spec.tables.table import Table, column_spellings, is_reserved, value_problem
from mulligan.spec.transfers import VARIABLE_NAME

Params = Mapping[str, str]

PARAMS_SCHEMA = any_of(named_values_schema(TEXT), {"type": "array", "items": TEXT})


def read_declared(node: YamlNode) -> dict[str, YamlNode]:
    """Read `params:`, which is a mapping of defaults or a list of names. A param with no default has a null node."""
    if isinstance(node.value, list):
        return {item.text(): YamlNode(None, item.text(), item.file, item.line) for item in node.value}
    return node.mapping("{night: null, genome: hg38}")


def resolve(declared: Mapping[str, YamlNode] | None, given: Params) -> dict[str, str]:
    """Return each param's value, in the order of their names. `declared` is None if any may be given."""
    nodes = dict(declared or {})
    for name, value in given.items():
        if declared is not None and name not in declared:
            advice = suggestion(name, declared, "params") or f" Declare it in the file: `params: [{name}]`."
            raise input_error(f"there is no param {quoted(name)}.{advice}")
        nodes[name] = nodes.get(name, YamlNode(None, name)).with_value(value)
    for node in nodes.values():
        _check(node)
    if missing := [node for node in nodes.values() if node.value is None]:
        names = " and ".join(quoted(node.key) for node in missing)
        flags = " ".join(f"--param {node.key}=VALUE" for node in missing)
        raise missing[0].error(f"no value was given for {names}. Add {flags}, or write a default here.")
    return {name: nodes[name].text() for name in sorted(nodes)}


def _check(node: YamlNode) -> None:
    name = node.key
    if not re.fullmatch(VARIABLE_NAME, name):
        raise node.error(f"{quoted(name)} cannot name a param, which is a variable. Use letters, digits and _.")
    if is_reserved(name):
        raise node.error(f'the param "{name}" has the name of a variable that programs rely on. Rename it.')
    if node.value is not None and (problem := value_problem([node.text()], f'the param "{name}"')):
        raise node.error(problem)


def refuse_clashes(table: Table, table_node: YamlNode, params: Params) -> None:
    """Refuse a table with a column that has a param's name, since one would hide the other."""
    for name in params:
        if name in table.columns or name in column_spellings(table.columns):
            raise table_node.error(f'"{name}" is both a param and a column of this table. Rename one of them.')


def filled_text(node: YamlNode, params: Params) -> str:
    """Return text with its params filled in. In a run that has params, any other `{name}` is taken for a mistake."""
    for name in placeholders(node.text()) if params else ():
        if name not in params:
            advice = suggestion(name, params, "params")
            raise node.error(f"{{{name}}} is not a param, and only those can be used in {quoted(node.key)}.{advice}")
    return fill(node.text(), params)


def filled_table(node: YamlNode | None, params: Params) -> YamlNode | None:
    """Return `each` or `tasks` with its params filled in. A wildcard in a value matches only itself.

    The exception is a param that is the whole text, which may be any table.
    """
    if not (node and params):
        return node
    if not isinstance(node.value, str):
        return _filled_cells(node, params)
    if re.fullmatch(r"\{\w+\}", node.value):
        return node.with_value(filled_text(node, params))
    if glob.escape(node.value) == node.value:
        return node.with_value(PlainPath(filled_text(node, params)))
    return node.with_value(filled_text(node, {name: glob.escape(value) for name, value in params.items()}))


def _filled_cells(node: YamlNode, params: Params) -> YamlNode:
    """Fill params into a list of rows. Other braces there are data, and stay."""
    if isinstance(node.value, list):
        return node.with_value([_filled_cells(item, params) for item in node.value])
    if isinstance(node.value, dict):
        return node.with_value({name: _filled_cells(item, params) for name, item in node.value.items()})
    return node.with_value(node.value and fill(node.value, params))


def with_fixed_names_filled(names: tuple[str, ...], params: Params) -> tuple[str, ...]:
    """Fill in the dependencies that name only params, and so are the same for every row. A blank one is none."""
    filled = (fill(name, params) if params.keys() >= set(placeholders(name)) else name for name in names)
    return tuple(filter(str.strip, filled))
