"""Calling a flyte 2.x task on one step of a ladder after another, and larger where it was too small."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from mulligan.api.blocks import Attempts
from mulligan.api.policies import Count, Policy, combined
from mulligan.api.results import Resources
from mulligan.api.settings import POOL_KEYS, PoolsByName, Steps, read_ladder, read_settings, read_size
from mulligan.api.tries import Tries
from mulligan.integrations.flyte.failures import flyte_evidence
from mulligan.integrations.flyte.overrides import overridden, size_of
from mulligan.integrations.flyte.policies import unless_asked

P = ParamSpec("P")
R = TypeVar("R")

_POOL_KEYS = (*POOL_KEYS, "max_wait", "queue", "gpu")


class _Options(Policy, total=False):
    name: str
    ladder: Steps
    pools: PoolsByName
    resources: Mapping[str, Any] | Resources


@overload
def climb(
    task: Callable[P, Awaitable[R]], policy: Count | Policy | None = None, /, **options: Unpack[_Options]
) -> Callable[P, Coroutine[Any, Any, R]]: ...
@overload
def climb(
    task: Callable[P, R], policy: Count | Policy | None = None, /, **options: Unpack[_Options]
) -> Callable[P, Coroutine[Any, Any, R]]: ...
def climb(task: Any, policy: Count | Policy | None = None, /, **options: Any) -> Any:
    """In a parent task, `await climb(child)(arguments)` retries the child by cause, in place of Flyte's retries.

    It takes what `mulligan.attempts` does. The size starts from the task's own, and so does the ladder: an
    interruptible task gets three tries on spot, and then regular machines.
    """
    if not (hasattr(task, "override") and hasattr(task, "aio")):
        raise TypeError("climb() takes a task of flyte 2.x, uncalled. flytekit 1.x cannot resize a retry.")
    name, steps, pools, resources = (options.pop(key, None) for key in ("name", "ladder", "pools", "resources"))
    if steps is None and pools is None:
        steps = ["spot", "regular"] if getattr(task, "interruptible", False) else ["regular"]
    ladder, size = read_ladder(steps, pools, _POOL_KEYS), size_of(task).overlaid(read_size(resources))
    settings = read_settings(unless_asked(combined(policy, options), "error"), ladder, size)

    async def call(*args: Any, **kwargs: Any) -> Any:
        tries = Tries(name or task.name, settings, flyte_evidence)
        async for attempt in Attempts(lambda: tries):
            placed = overridden(
                task, tries.placement, may_move_on=tries.placement.step != settings.terms.rungs[-1].name
            )
            with attempt:
                return await placed.aio(*args, **kwargs)
        raise AssertionError("the last attempt returns or raises")

    return call
