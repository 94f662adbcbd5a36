"""`pools:`, the ladders that name them, and the settings that go to their backends."""

from collections.abc import Callable, Mapping
from typing import Any

from mulligan.model.pools import BackendSchema, Converter, Ladder, Pool, Price, Step
from mulligan.model.resources import NOTHING, Resources
from mulligan.spec.nodes import Node
from mulligan.spec.resources import excess, read_resources
from mulligan.spec.wording import quoted, suggestion

_RATES = dict.fromkeys(Price.__struct_fields__, Node.number)
_POOL: Mapping[str, Callable[[Node], Any]] = {
    "spot": Node.boolean,
    "price": lambda node: Price(**node.read(_RATES, "{cpu: 0.04}")),
    "max": read_resources,
    "max_wait": Node.duration,
    "max_running": lambda node: node.whole(1),
    "launch_interval": Node.duration,
    "submit_ahead": Node.boolean,
}


class Pools:
    """`forced` is the backend given on the command line, which takes over every pool."""

    def __init__(self, node: Node | None, backends: Mapping[str, BackendSchema], forced: str | None) -> None:
        self.backends = backends
        self.replaced: set[str] = set()  # These need not be installed, and their settings are ignored.
        self._forced = Node(forced, "--backend") if forced else None
        written = node.mapping("{spot: {backend: slurm}}") if node else {}
        written = written or {forced or "local": Node(None, forced or "local")}
        self.by_name = {name: self._pool(pool) for name, pool in written.items()}
        self._ladders = {name: (Step(pool, floor=self._machine(pool)),) for name, pool in self.by_name.items()}

    def only_ladder(self) -> Ladder | None:
        return next(iter(self._ladders.values())) if len(self._ladders) == 1 else None

    def ladder_of_one(self, node: Node) -> Ladder:
        name = node.text()
        if name not in self._ladders:
            raise node.error(f"there is no pool {quoted(name)}.{suggestion(name, self.by_name, 'pools')}")
        return self._ladders[name]

    def ladder(self, node: Node) -> Ladder:
        if not node.items():
            raise node.error("this ladder has no steps. List its pools, cheapest first.")
        return tuple(map(self._step, node.items()))

    def check_image(self, image: Node, ladder: Ladder, warnings: list[str]) -> None:
        if doubt := self._doubt_about_images(ladder):
            warnings.append(image.warning(doubt))

    def _doubt_about_images(self, ladder: Ladder) -> str | None:
        schemas = [(step.pool, self.backends[step.pool.backend]) for step in ladder]
        engines = [(pool, it.container_engine and it.container_engine(pool)) for pool, it in schemas]
        for pool, engine in engines:
            if engine and not engine.program:
                return (
                    f'"image" needs Docker or Podman, and neither answers. So the pool {quoted(pool.name)} '
                    "runs the command on the host, unless this run has already used one."
                )
        if not any(engine for _, engine in engines) and not any(it.runs_images for _, it in schemas):
            return '"image" has no effect, since no pool in the ladder runs containers.'
        return None

    def needs_command(self, ladder: Ladder) -> bool:
        return any(self.backends[step.pool.backend].needs_command for step in ladder)

    def job_settings(self, node: Node) -> dict[str, Any]:
        converters = self._schema(node.holding(node.key)).job_keys
        return _converted(node.fields(converters), converters)

    def _schema(self, node: Node) -> BackendSchema:
        name = node.text()
        try:
            return self.backends[name]
        except KeyError:
            advice = suggestion(name, list(self.backends), "installed backends")
            raise node.error(f"there is no backend {quoted(name)}.{advice}") from None
        except ImportError as error:
            raise node.error(f"the backend {quoted(name)} cannot be loaded: {error}. Install what it needs.") from None

    def _pool(self, node: Node) -> Pool:
        if not node.key.strip():
            raise node.error("this pool has no name. Give it one.")
        written = node.mapping("{backend: local}")
        named = written["backend"] if "backend" in written and written["backend"].value else node.holding("local")
        backend = self._forced or named
        converters = self._schema(backend).pool_keys
        if backend.text() != named.text():
            self.replaced.add(named.text())
            node = node.holding({key: field for key, field in written.items() if key in _POOL})
        fields = node.fields(["backend", *_POOL, *converters])
        common = {key: _POOL[key](field) for key, field in fields.items() if key in _POOL}
        if common.get("submit_ahead") and not self._schema(backend).submits_ahead:
            if not self._forced:
                raise fields["submit_ahead"].error(f"the {backend.text()} backend cannot submit ahead. Remove this.")
            del common["submit_ahead"]
        own = {key: field for key, field in fields.items() if key not in _POOL and key != "backend"}
        settings, pool_size = _converted(own, converters), self._schema(backend).pool_size
        if pool_size:
            common["max"] = pool_size(settings).overlaid(common.get("max", NOTHING))
        return Pool(node.key, backend.text(), settings=settings, **common)

    def _machine(self, pool: Pool) -> Resources:
        """The least that an attempt gets there, whatever it asks for."""
        schema = self.backends[pool.backend]
        is_fixed = schema.has_fixed_machines or schema.pool_size is not None
        return pool.max.having("time", None) if is_fixed else NOTHING

    def _step(self, node: Node) -> Step:
        if isinstance(node.value, str):
            return self.ladder_of_one(node)[0]
        readers = {"pool": self.ladder_of_one, "tries": lambda node: node.count(1), "resources": read_resources}
        written = node.read(readers, "{pool: spot, tries: 3}")
        if "pool" not in written:
            raise node.error('this step has no "pool". Write it like {pool: spot, tries: 3}.')
        [plain] = written["pool"]
        step = Step(plain.pool, written.get("tries"), plain.floor.at_least(written.get("resources", NOTHING)))
        if problem := excess(step.floor, (step,)):
            raise node.error(f"this step asks for {problem[1]}. Lower the one or raise the other.")
        return step


def _converted(fields: Mapping[str, Node], converters: Mapping[str, Converter]) -> dict[str, Any]:
    return {key: _setting(node, converters[key]) for key, node in fields.items()}


def _setting(node: Node, convert: Converter) -> Any:
    try:
        return convert(node.plain())
    except ValueError as error:
        raise node.error(f"{node.key}: {error}") from None
    except (TypeError, AttributeError, LookupError):
        # A converter that was written for text need not expect a list.
        raise node.mismatch("of the form that its backend documents") from None
