"""The ids that backends give to attempts, as people see and type them."""

import re

_POD_SUFFIX = re.compile(r"-[a-z0-9]{5}$")  # Kubernetes adds it to a Job's name, for the name of its pod.


def short_id(backend_id: str | None) -> str:
    """Return an id without its namespace or project, as the platform's own listings show it. It may be empty."""
    return (backend_id or "").rpartition("/")[2]


def is_meant_by(backend_id: str, typed: str) -> bool:
    """Return whether a person who types this means that id: whole or short, or by its pod or its Slurm array."""
    short = short_id(backend_id)
    return typed in (backend_id, short, short.partition("_")[0]) or stem_of(typed) in (backend_id, short)


def stem_of(typed: str) -> str:
    """Return the part of what was typed that every id which it may mean contains."""
    return _POD_SUFFIX.sub("", typed)
