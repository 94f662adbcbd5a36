"""Reading `pools:`, the ladders that name them, `resources:`, and the settings that go to the pools' backends."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from mulligan.model.pools import BackendCapabilities, Ladder, Pool, Price, Step
from mulligan.model.resources import NO_RESOURCES, Resources, format_amount
from mulligan.model.settings import (
    BOOLEAN,
    COUNT,
    DURATION,
    NUMBER,
    SIZE,
    TEXT,
    WHOLE_NUMBER,
    Key,
    any_of,
    mapping_schema,
    one_or_list,
)
from mulligan.model.text import quoted, suggestion
from mulligan.spec.nodes import YamlNode

_MIN_CPUS = 0.001  # Kubernetes counts in thousandths of a CPU.
_RESOURCES_EXAMPLE = "{cpus: 2, memory: 4G, time: 30m}"

RESOURCE_KEYS = {
    "cpus": Key("The number of CPUs, which may be a fraction.", partial(YamlNode.number, minimum=_MIN_CPUS), NUMBER),
    "memory": Key("The amount of memory.", YamlNode.positive_size, SIZE),
    "time": Key("The time limit of one attempt.", YamlNode.positive_duration, DURATION),
    "disk": Key("The amount of scratch space.", YamlNode.positive_size, SIZE),
    "gpus": Key("The number of GPUs.", YamlNode.whole_number, WHOLE_NUMBER),
    "gpu_memory": Key("The amount of GPU memory.", YamlNode.positive_size, SIZE),
}
_RESOURCES = mapping_schema(RESOURCE_KEYS)


def read_resources(node: YamlNode) -> Resources:
    return Resources(**node.read(RESOURCE_KEYS, _RESOURCES_EXAMPLE))


def resource_fields(node: YamlNode) -> dict[str, YamlNode]:
    """Return the nodes under `resources:` by dimension, without reading their amounts."""
    return node.fields(RESOURCE_KEYS, _RESOURCES_EXAMPLE)


def find_excess(size: Resources, ladder: Ladder) -> tuple[str, str] | None:
    """Return the dimension in which a size fits no step, with a phrase that says so, or None if it fits one."""
    if any(not size.exceeding(step.pool.max) for step in ladder):
        return None
    dimension = size.exceeding(ladder[-1].pool.max)[0]
    too_small = (step.pool for step in ladder if dimension in size.exceeding(step.pool.max))
    largest = max(too_small, key=lambda pool: pool.max.get(dimension) or 0)
    asked = format_amount(dimension, size.get(dimension) or 0)
    limit = format_amount(dimension, largest.max.get(dimension) or 0)
    return dimension, f'{dimension}: {asked}, but the max of pool "{largest.name}" is {limit}'


_PRICE_KEYS = {
    "cpu": Key("The hourly rate for each CPU.", YamlNode.number, NUMBER),
    "memory": Key("The hourly rate for each GiB of memory.", YamlNode.number, NUMBER),
    "gpu": Key("The hourly rate for each GPU.", YamlNode.number, NUMBER),
    "machine": Key("The hourly rate for each attempt, whatever its size.", YamlNode.number, NUMBER),
}

POOL_KEYS = {
    "backend": Key("What runs the pool's attempts. The default is `local`.", YamlNode.text),
    "spot": Key("`true` if its machines can be taken back.", YamlNode.boolean, BOOLEAN),
    "price": Key(
        "Hourly rates for `cpu`, `memory` (for each GiB), `gpu` and `machine`.",
        lambda node: Price(**node.read(_PRICE_KEYS, "{cpu: 0.04}")),
        mapping_schema(_PRICE_KEYS),
    ),
    "max": Key(
        "The largest `resources` that it gives one attempt. A job that fits no step of its ladder is refused.",
        read_resources,
        _RESOURCES,
    ),
    "max_wait": Key("How long a job queues here before it moves to its next step.", YamlNode.duration, DURATION),
    "max_running": Key("The most attempts at once.", partial(YamlNode.whole_number, minimum=1), WHOLE_NUMBER),
    "launch_interval": Key("The least time between launches.", YamlNode.duration, DURATION),
    "submit_ahead": Key(
        "`true` lets dependent jobs [wait in Slurm's own queue](../guide/slurm.md#submitting-ahead).",
        YamlNode.boolean,
        BOOLEAN,
    ),
}

_STEP_KEYS = {
    "pool": Key("The name of the step's pool.", YamlNode.text),
    "tries": Key("The tries that a job has here before it moves on.", partial(YamlNode.count, minimum=1), COUNT),
    "resources": Key("The least that an attempt is given here.", read_resources, _RESOURCES),
}
LADDER_SCHEMA = one_or_list(any_of(TEXT, mapping_schema(_STEP_KEYS)))


def _read_containers_off(value: Any) -> str:
    if value != "off":
        raise ValueError("this backend cannot run containers. Write off, or remove this.")
    return "off"


# Every backend that cannot run images still takes this key.
_CONTAINERS_OFF = Key("`off` runs a job that has an image on the host.", _read_containers_off)


class Pools:
    """The pools of one jobs file, and the readers of the job keys that depend on them.

    `forced_backend` is the one that `--backend` names. It takes over every pool, and the settings of the backends
    that it replaces are ignored.
    """

    def __init__(
        self, node: YamlNode | None, backends: Mapping[str, BackendCapabilities], forced_backend: str | None
    ) -> None:
        self.backends = backends
        self._forced = YamlNode(forced_backend, "--backend") if forced_backend else None
        # Each backend that was replaced, with what it can do, or None if it is not installed.
        self._replaced: dict[str, BackendCapabilities | None] = {}
        default_name = forced_backend or "local"
        written = node.mapping("{spot: {backend: slurm}}") if node else {}
        written = written or {default_name: YamlNode(None, default_name)}
        self.by_name = {name: self._read_pool(pool) for name, pool in written.items()}
        self._ladders = {name: (Step(pool, floor=self._machine_size(pool)),) for name, pool in self.by_name.items()}

    def only_ladder(self) -> Ladder | None:
        """Return the ladder of a job that names no pool: the only pool, or None if there are several."""
        return next(iter(self._ladders.values())) if len(self._ladders) == 1 else None

    def ladder_of_one(self, node: YamlNode) -> Ladder:
        """Read `pool: NAME`, as a ladder of one step."""
        name = node.text()
        if name not in self._ladders:
            raise node.error(f"there is no pool {quoted(name)}.{suggestion(name, self.by_name, 'pools')}")
        return self._ladders[name]

    def ladder(self, node: YamlNode) -> Ladder:
        """Read `ladder:`."""
        if not node.items():
            raise node.error("this ladder has no steps. List its pools, cheapest first.")
        return tuple(map(self._read_step, node.items()))

    def check_image(self, image: YamlNode, ladder: Ladder, warnings: list[str]) -> None:
        """Refuse a ladder with a pool that can never run an image.

        A missing container engine gets only a warning, so that `check` works on any machine.
        """
        for pool in (step.pool for step in ladder if not step.pool.ignores_images):
            capabilities = self.backends[pool.backend]
            if not (capabilities.runs_images or capabilities.container_engine):
                raise image.error(
                    f"the {pool.backend} backend of the pool {quoted(pool.name)} cannot run an image. Remove the "
                    "image, or give that pool `containers: off` to run the command on the host."
                )
            if capabilities.container_engine and not capabilities.container_engine(pool).program:
                consequence = f"the pool {quoted(pool.name)} cannot run it on this machine"
                warnings.append(image.warning(f'"image" needs Docker or Podman, so {consequence}.'))

    def needs_command(self, ladder: Ladder) -> bool:
        return any(self.backends[step.pool.backend].needs_command for step in ladder)

    def is_backend(self, name: str) -> bool:
        """Return True if a job may have a key of this name for a backend's settings.

        It looks through the names and does not load the backend, which may fail.
        """
        is_in_use = any(pool.backend == name for pool in self.by_name.values())
        return is_in_use or name in self._replaced or name in iter(self.backends)

    def read_job_settings(self, node: YamlNode) -> dict[str, Any]:
        """Read a job's settings for the backend that the node's key names."""
        if node.key in self._replaced:
            capabilities = self._replaced[node.key]
            if capabilities:
                _refuse_to_drop_software(node.key, capabilities, node.mapping())
            return {}
        keys = self._capabilities(node.with_value(node.key)).job_keys
        return {name: _read_setting(field, keys[name]) for name, field in node.fields(keys).items()}

    def _capabilities(self, node: YamlNode) -> BackendCapabilities:
        """Load the backend that the node names, and return what it can do."""
        name = node.text()
        try:
            return self.backends[name]
        except KeyError:
            advice = suggestion(name, list(self.backends), "installed backends")
            raise node.error(f"there is no backend {quoted(name)}.{advice}") from None
        except ImportError as error:
            raise node.error(f"the backend {quoted(name)} cannot be loaded: {error}. Install what it needs.") from None

    def _read_pool(self, node: YamlNode) -> Pool:
        """Read one item under `pools:`. Any key that is not one of POOL_KEYS belongs to the pool's backend."""
        if not node.key.strip():
            raise node.error("this pool has no name. Give it one.")
        written = dict(node.mapping("{backend: local}"))
        named = written.pop("backend", None)
        if named is None or not named.value:
            named = node.with_value("local")
        backend = self._forced or named
        capabilities = self._capabilities(backend)
        if backend.text() != named.text():
            self._replace_backend(named.text(), written)
            written = {name: field for name, field in written.items() if name in POOL_KEYS}

        own_keys = capabilities.pool_keys
        if not capabilities.runs_images:
            own_keys = {"containers": _CONTAINERS_OFF, **own_keys}
        fields = node.with_value(written).fields([*POOL_KEYS, *own_keys])
        common = {name: POOL_KEYS[name].read(field) for name, field in fields.items() if name in POOL_KEYS}
        if common.get("submit_ahead") and not capabilities.submits_ahead:
            if not self._forced:
                raise fields["submit_ahead"].error(f"the {backend.text()} backend cannot submit ahead. Remove this.")
            del common["submit_ahead"]
        own = {name: _read_setting(field, own_keys[name]) for name, field in fields.items() if name not in POOL_KEYS}
        if capabilities.pool_size:
            common["max"] = capabilities.pool_size(own).overlaid(common.get("max", NO_RESOURCES))
        return Pool(node.key, backend.text(), settings=own, **common)

    def _replace_backend(self, backend: str, written: Mapping[str, YamlNode]) -> None:
        """Record that `--backend` has taken over a pool of this backend, which need not be installed."""
        try:
            capabilities = self.backends[backend]
        except (KeyError, ImportError):
            self._replaced[backend] = None
        else:
            _refuse_to_drop_software(backend, capabilities, written)
            self._replaced[backend] = capabilities

    def _machine_size(self, pool: Pool) -> Resources:
        """Return the least that an attempt gets in a pool, whatever it asks for."""
        capabilities = self.backends[pool.backend]
        is_fixed = capabilities.has_fixed_machines or capabilities.pool_size is not None
        return pool.max.with_amount("time", None) if is_fixed else NO_RESOURCES

    def _read_step(self, node: YamlNode) -> Step:
        """Read one step of a ladder: a pool's name, or a mapping."""
        if isinstance(node.value, str):
            return self.ladder_of_one(node)[0]
        written = node.read(_STEP_KEYS, "{pool: spot, tries: 3}")
        if "pool" not in written:
            raise node.error('this step has no "pool". Write it like {pool: spot, tries: 3}.')
        [bare] = self.ladder_of_one(node.mapping()["pool"])
        step = Step(bare.pool, written.get("tries"), bare.floor.at_least(written.get("resources", NO_RESOURCES)))
        if excess := find_excess(step.floor, (step,)):
            raise node.error(f"this step asks for {excess[1]}. Lower the one or raise the other.")
        return step


def _refuse_to_drop_software(backend: str, capabilities: BackendCapabilities, written: Mapping[str, YamlNode]) -> None:
    """Refuse to ignore a setting that chooses software, since the job would then run with the wrong software."""
    for key in capabilities.software_keys:
        if key in written and written[key].value:
            raise written[key].error(
                f"{quoted(key)} chooses this job's software on {backend}, and --backend would run the job without "
                "it. Remove it, or move it into the command."
            )


def _read_setting(node: YamlNode, key: Key) -> Any:
    """Read a value with a backend's own reader, and give any error the value's file and line."""
    try:
        return key.read(node.plain())
    except ValueError as error:
        raise node.error(f"{node.key}: {error}") from None
    except (TypeError, AttributeError, LookupError):
        # A reader that was written for text need not expect a list.
        raise node.must_be("of the form that its backend documents") from None
