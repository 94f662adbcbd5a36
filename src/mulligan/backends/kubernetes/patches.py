"""Laying what the user wrote over a pod."""

import re
from typing import Any

from kubernetes import client

_LIST = re.compile(r"list\[(.+)\]", re.I)
_REPLACED_WHOLE = ("command", "args")


def patched(pod: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = _merged(pod, _typed(patch, "V1PodTemplateSpec"))
    return merged


def _merged(base: Any, patch: Any, key: str = "") -> Any:
    if patch is None:  # A key with nothing under it must not wipe what mulligan put there.
        return base
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {name: _merged(base.get(name), value, name) for name, value in patch.items()}
    if not (isinstance(base, list) and isinstance(patch, list)) or key in _REPLACED_WHOLE:
        return patch
    # One volume can be mounted in several places.
    field = "mountPath" if key == "volumeMounts" else "name"
    items = list(base)
    for item in patch:
        names = [other.get(field) if isinstance(other, dict) else None for other in items]
        if isinstance(item, dict) and item.get(field) and item[field] in names:
            position = names.index(item[field])
            items[position] = _merged(items[position], item) if key == "containers" else item
        else:
            items.append(item)
    return items


def _typed(value: Any, kind: str) -> Any:
    """A jobs file is all text, so the client's models say what is a number. What fits nothing is left to be refused."""
    if isinstance(value, list):
        items = _LIST.fullmatch(kind)
        return [_typed(item, items[1] if items else "") for item in value]
    if isinstance(value, dict):
        model = getattr(client, kind, None) if kind.startswith("V1") else None
        kinds = {model.attribute_map[name]: kind for name, kind in model.openapi_types.items()} if model else {}
        return {key: _typed(item, kinds.get(key, "")) for key, item in value.items()}
    if kind == "bool" and isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower(), value)
    if kind in ("int", "object") and isinstance(value, str) and re.fullmatch("-?[0-9]+|0o[0-7]+", value):
        return int(value, 8 if re.fullmatch("0o?[0-7]+", value) else 10)  # File modes are written in octal.
    return value
