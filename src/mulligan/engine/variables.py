"""The environment variables that a run's commands name, and how they differ from those of its earlier attempts.

Attempts inherit the controller's environment, so `SAMPLE=A mulligan run ...` is other work than `SAMPLE=B`.
The ledger keeps a digest of each value, taken after its secrets are masked. A rotated token is therefore no change.
"""

import os
import pwd
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct

from mulligan.backends.registry import shares_a_disk
from mulligan.engine.digests import digest
from mulligan.engine.results.files import ScriptReader
from mulligan.model.jobs import Command, JobSpec, Plan, Script
from mulligan.model.pools import Pool
from mulligan.model.text import MASK, mask

# These two stand in for a digest. An empty variable counts as unset.
_UNSET = 0
_ANY_VALUE = 1

# These differ from one login to the next, and say nothing of the work.
_SESSION_VARIABLES = (
    r"_|OLDPWD|SHLVL|LINES|COLUMNS|DISPLAY|KRB5CCNAME|MAIL|STY|REMOTEHOST|INVOCATION_ID|JOURNAL_STREAM|TMPDIR"
    r"|(SSH|XDG|DBUS|TMUX|TERM|ITERM|WINDOW|VSCODE|GPG|GNOME|KITTY|WT|HIST|SYSTEMD|MOTD|SUDO|SECURITY).*|.*SESSION.*"
)
# These also differ between a login and cron. Their prefixes are exact, since SESSION or WINDOW may be a parameter.
_LOGIN_VARIABLES = (
    r"_.*|OLDPWD|SHLVL|LINES|COLUMNS|DISPLAY|KRB5CCNAME|MAIL|STY|REMOTEHOST|INVOCATION_ID|JOURNAL_STREAM"
    r"|TMPDIR|TMUX|TMUX_PANE|TERM|COLORTERM|NO_COLOR|LS_COLORS|WINDOWID|HOME|USER|LOGNAME|SHELL|LANG|TZ"
    r"|EDITOR|VISUAL|PAGER|PS[1-4]|VIRTUAL_ENV.*|LOADEDMODULES|MODULESHOME|HIST(FILE|SIZE|CONTROL)|(?i:\w+_proxy)"
    r"|(LD_LIBRARY_|LIBRARY_|PKG_CONFIG_|PYTHON|MAN|INFO|MODULE|CLASS|C)?PATH|AWS_ACCESS_KEY_ID"
    r"|(SSH|XDG|DBUS|TERM|ITERM|VSCODE|GPG|GNOME|KITTY|SYSTEMD|SUDO|LC|LMOD)_.*"
    r"|CONDA_(PREFIX.*|EXE|PYTHON_EXE|DEFAULT_ENV|SHLVL|PROMPT_MODIFIER|BACKUP_.*)"
)
# An attempt gets these from mulligan, its scheduler or its shell.
_SUPPLIED_VARIABLES = (
    r"(MULLIGAN|SLURM|SLURMD|BASH)_.*|CUDA_VISIBLE_DEVICES|PWD|HOSTNAME|E?UID|PPID|RANDOM|SECONDS|LINENO|IFS"
)
# Masking would hide these, which is harmless in a message but would make different work look the same.
_ONLY_LOOKS_SECRET = (
    r"(?i)(\w+_)?((S3|OBJECT|SAMPLE|SORT|PARTITION|INPUT|OUTPUT|FILE|CACHE|GROUP|JOIN|ROW|DATE)_KEY=[^?@]*|PASS=\d\d?)"
    r"|(?!\w*(API|SECRET|ACCESS|PRIVATE|TOKEN|PASS))\w+_KEY=[a-z0-9]{1,11}+([-_./=]++[a-z0-9]{0,11}+)*+"  # Short words.
)

_COMMENT = r"(?m)^[ \t]*#(?!SBATCH).*"
# A shell's $NAME, or the forms in which other languages and programs ask for a variable.
_MENTION = (
    r"\$\{?#?([A-Za-z_]\w*)|(?i:env|environ|environ\.get)[ \t]*[(\[{][ \t]*[\"']?([A-Za-z_]\w*)"
    r"|(?:printenv |process\.env\.|--export=(?:ALL,)?|--env[ =]|-e )([A-Z_][A-Z0-9_]*)\b(?!=)"
)
# An assignment that is neither indented nor after a condition, so that it always happens.
_ASSIGNMENT = r"(?m)(?:^|; *)(?:export |readonly )?([A-Za-z_]\w*)=(?=([^;\n]*))|\bfor ([A-Za-z_]\w*) in\b"


class VariableDifference(Struct, frozen=True):
    """A VariableDifference holds the names of the variables that are not as a run recorded them."""

    missing: tuple[str, ...]
    changed: tuple[str, ...]
    added: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.missing or self.changed or self.added)


class Variables:
    """Variables holds the inherited variables that a plan's commands, scripts and hooks name, with value digests."""

    def __init__(self, plan: Plan) -> None:
        self._scripts = ScriptReader(plan.directory)
        self._by_spec: dict[str, frozenset[str]] = {}
        self.of_hooks: set[str] = set()
        for spec in {job.spec.name: job.spec for job in plan.jobs}.values():
            self._add(spec)
        names = self.of_hooks.union(*self._by_spec.values())
        if "USER" in names:
            _supply_user()
        self.digests = {name: _value_digest(name) for name in sorted(names)}

    def compared_with(self, recorded: Mapping[str, int]) -> VariableDifference:
        """Return how the present values differ from the digests that a run recorded.

        Only what is both recorded and named now is compared, so that an older ledger or an edit is no difference.
        """
        pairs = {name: (recorded[name], now) for name, now in self.digests.items() if recorded.get(name, now) != now}
        no_digest = (_UNSET, _ANY_VALUE)
        return VariableDifference(
            missing=tuple(name for name, (_, now) in pairs.items() if now == _UNSET),
            changed=tuple(name for name, (then, now) in pairs.items() if _UNSET not in (then, now)),
            added=tuple(name for name, (then, now) in pairs.items() if then == _UNSET and now not in no_digest),
        )

    def specs_naming(self, names: Collection[str]) -> set[str]:
        """Return the names of the specs whose commands or scripts read any of these variables."""
        return {spec_name for spec_name, named in self._by_spec.items() if not named.isdisjoint(names)}

    def _add(self, spec: JobSpec) -> None:
        """Note the variables that a spec's attempts and hooks inherit and read, less those that the job is given."""
        hooks = filter(None, (spec.cleanup, spec.on_give_up))
        in_hooks = {name for hook in hooks for name in self._named_in(hook.command, spec)}
        named = self._named_in(spec.command, spec).union(*(self._named_in(line, spec) for line in _setup_lines(spec)))
        if not (named or in_hooks):
            return
        given = {*spec.env, *spec.columns, *spec.spellings, *spec.params, *spec.staging.variables("")}
        self.of_hooks |= in_hooks - given
        if any(_inherits_environment(spec, step.pool) for step in spec.ladder):
            self._by_spec[spec.name] = named - given

    def _named_in(self, command: Command, spec: JobSpec) -> frozenset[str]:
        """Return the variables that the command and its scripts read, and that none of them sets first."""
        texts = (command_text(command), *self._scripts.texts_run_by(command, spec.workdir))
        scans = [_scan(text) for text in texts]
        return frozenset().union(*(read for read, _ in scans)).difference(*(assigned for _, assigned in scans))


class InheritedVariables:
    """InheritedVariables follows what a program's environment means for the calls that it submits.

    A backend keeps the environment of its first launch, so a call must bring whatever the program has changed since.
    """

    def __init__(self, spec: JobSpec) -> None:
        self._are_inherited = any(_inherits_environment(spec, step.pool) for step in spec.ladder)
        self._given = spec.env
        self._at_start = set(os.environ.items())
        self._changed: set[str] = set()

    def changes(self) -> dict[str, str | None]:
        """Return the present value of each variable that has ever been seen to change. One that is unset has None."""
        self._changed.update(name for name, _ in self._at_start.symmetric_difference(os.environ.copy().items()))
        return {name: os.environ.get(name) for name in self._changed.copy() if self._counts(name)}

    def digests(self, names: Collection[str]) -> dict[str, int]:
        """Return a digest of each of these variables that could change a call's work."""
        return {name: _value_digest(name) for name in sorted(names) if self._counts(name)}

    def _counts(self, name: str) -> bool:
        return self._are_inherited and name not in self._given and _affects_the_work(name, starts_a_path=False)


def environment_digest(masks_secrets: bool = True) -> int:
    """Return a digest of the whole environment, less the session's variables."""
    items = sorted(item for item in os.environ.items() if not _may_be_of_the_session(item[0]))
    return digest([(name, _masked(name, value)) for name, value in items] if masks_secrets else items)


def work_variables(includes_tokens: bool = True) -> dict[str, int]:
    """Return a digest of each variable that is set and that a program might take as a parameter.

    A token is a variable whose whole value is a secret, unlike a URL with a password in it.
    """
    names = (name for name, value in os.environ.items() if value and _affects_the_work(name, starts_a_path=False))
    digests = {name: _value_digest(name) for name in names if not _may_be_of_the_session(name)}
    return {name: digest for name, digest in digests.items() if includes_tokens or digest != _ANY_VALUE}


def holds_a_secret(name: str, value: str) -> bool:
    """Return whether all or part of a variable's value looks like a secret."""
    return _masked(name, value) != value


def is_supplied_variable(name: str) -> bool:
    """Return whether an attempt gets a variable from mulligan, its scheduler or its shell."""
    return re.fullmatch(_SUPPLIED_VARIABLES, name) is not None


def is_session_variable(name: str) -> bool:
    """Return whether a variable surely differs from one login to the next, unlike SESSION_ID or XDG_CACHE_HOME."""
    is_of_the_login = re.fullmatch(_LOGIN_VARIABLES, name) and not name.endswith("_HOME")
    return bool(is_of_the_login) and _may_be_of_the_session(name)


def command_text(command: Command) -> str:
    """Return what is written in the command itself, which is nothing for a `script`."""
    if isinstance(command, Script):
        return ""
    return command if isinstance(command, str) else " ".join(command)


def _may_be_of_the_session(name: str) -> bool:
    return re.fullmatch(_SESSION_VARIABLES, name) is not None


@lru_cache(maxsize=256)
def _scan(text: str) -> tuple[frozenset[str], frozenset[str]]:
    """Return the variables that the text reads, and those that it sets before it reads them."""
    code = re.sub(_COMMENT, "", text) if "#" in text else text
    first_read: dict[str, int] = {}
    for match in re.finditer(_MENTION, code):
        name = match[1] or match[2] or match[3]
        following = code[match.end() : match.end() + len('}"/')]
        if _affects_the_work(name, starts_a_path=following.lstrip('}"').startswith("/")):
            first_read.setdefault(name, match.start())
    assigned = set()
    may_assign = "=" in code or "for " in code  # Most commands do not, and the pattern is slow to compile.
    for match in re.finditer(_ASSIGNMENT, code) if may_assign else ():
        name = match[1] or match[3]
        if first_read.get(name, len(code) + 1) > max(match.end(), match.end(2)):
            assigned.add(name)
    return frozenset(first_read), frozenset(assigned)


@lru_cache(maxsize=256)
def _affects_the_work(name: str, starts_a_path: bool) -> bool:
    """Return whether a mention of a variable counts.

    One of the login's counts only at the start of a path, where a blank would lead to another directory.
    """
    if is_supplied_variable(name):
        return False
    return not re.fullmatch(_LOGIN_VARIABLES, name) or name == "USER" or starts_a_path


def _value_digest(name: str) -> int:
    """Digest a variable's value. For a secret, a scratch directory or the login's own, only being set counts."""
    value = os.environ.get(name)
    if not value:
        return _UNSET
    masked = _masked(name, value)
    is_scratch = name in ("TMP", "TEMP") and value.startswith("/")  # Otherwise it may be a temperature.
    if masked == MASK or is_scratch or re.fullmatch(_LOGIN_VARIABLES, name):
        return _ANY_VALUE
    return digest(name, masked)


@lru_cache(maxsize=1024)
def _masked(name: str, value: str) -> str:
    """Return a variable's value with any secrets in it masked."""
    if re.fullmatch(_ONLY_LOOKS_SECRET, f"{name}={value}"):
        return value
    return mask(f"{name}={value}", {name: value}).removeprefix(f"{name}=")


def _supply_user() -> None:
    """Set USER as a login does, since some crons leave it out."""
    with suppress(KeyError):
        os.environ.setdefault("USER", pwd.getpwuid(os.getuid()).pw_name)


def _setup_lines(spec: JobSpec) -> Iterator[str]:
    for step in spec.ladder:
        yield from step.pool.settings.get("setup", ())
        yield from spec.settings.get(step.pool.backend, {}).get("setup", ())


def _inherits_environment(spec: JobSpec, pool: Pool) -> bool:
    """Return whether attempts in a pool get the controller's environment. Those in a container or a cloud do not."""
    is_on_the_host = not spec.image or pool.ignores_images
    return is_on_the_host and shares_a_disk(pool.backend)
