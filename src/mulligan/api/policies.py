"""A policy as the user writes it. Applying the decorator imports this, so it imports little."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Required, TypeAlias, TypedDict

if TYPE_CHECKING:
    from datetime import timedelta

    Duration: TypeAlias = str | timedelta
else:
    Duration = Any

Count: TypeAlias = int | Literal["unlimited"]
Budget: TypeAlias = Count | Mapping[str, Any]


class Rule(TypedDict, total=False):
    """Your own diagnosis. Every condition that is given must hold, and the first rule that matches wins."""

    cause: Required[str]
    exception: type[BaseException] | tuple[type[BaseException], ...]
    when: Callable[[Any], object]
    log: str
    exit_code: int | Collection[int]
    advice: str


class Policy(TypedDict, total=False):
    """What a jobs file has under `retry:`, and its `rules:`."""

    retries: Count
    max_attempts: Count
    only: str | Collection[str]
    climb_on: str | Collection[str]
    backoff: Duration | Mapping[str, Any]
    stop_on_repeat: bool
    rules: Sequence[Rule]
    preempted: Budget
    node: Budget
    capacity: Budget
    memory: Budget
    gpu_memory: Budget
    disk: Budget
    timeout: Budget
    transient: Budget
    unknown: Budget
    error: Budget
    config: Budget
    cancelled: Budget


def combined(policy: object, keywords: Mapping[str, object]) -> dict[str, Any]:
    """A bare count is short for `retries`."""
    written = {} if policy is None else policy if isinstance(policy, Mapping) else {"retries": policy}
    return {**written, **keywords}
