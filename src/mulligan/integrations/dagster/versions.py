"""The releases whose private API `internals` is known to fit."""

import re
from importlib.metadata import PackageNotFoundError, version

OLDEST, TOO_NEW = (0, 29), (0, 30)  # Of dagster-k8s, which pins its own release of dagster.

_WANTED = "dagster-k8s>={}.{},<{}.{}".format(*OLDEST, *TOO_NEW)
_INSTALL = f"pip install '{_WANTED}' 'kubernetes>=32' 'urllib3>=2.3'"


def require_dagster() -> None:
    try:
        found = version("dagster-k8s")
    except PackageNotFoundError:
        raise ImportError(f"mulligan's Dagster executor needs dagster-k8s: {_INSTALL}") from None
    if not OLDEST <= tuple(map(int, re.findall("[0-9]+", found)[:2])) < TOO_NEW:
        raise ImportError(
            f"mulligan's Dagster executor works with {_WANTED}, and this is {found}. "
            f"Upgrade mulligan, or get a release that fits: {_INSTALL}"
        )
