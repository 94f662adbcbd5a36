"""Run batch jobs on unreliable compute, and retry each failure in the way that cures its cause.

The public surface is the `mulligan` command, the names below, the integrations, `mulligan.backends` and
`mulligan.testing`. Every other module is private.

Each name is imported when it is first used, since every command and every local supervisor imports this package.
"""

__version__ = "0.1.0"

__all__ = [
    "Attempt",
    "AttemptResult",
    "Cause",
    "Diagnosis",
    "Executor",
    "Growth",
    "Job",
    "JobResult",
    "MulliganError",
    "Policy",
    "Resources",
    "Rule",
    "RunResult",
    "attempts",
    "diagnose",
    "no_waits",
    "retry",
    "run",
]

TYPE_CHECKING = False  # Type checkers take this name as true. The supervisor must not pay for importing `typing`.
if TYPE_CHECKING:
    from mulligan.api.attempts import Attempt, attempts, no_waits
    from mulligan.api.decorator import retry
    from mulligan.api.diagnose import diagnose
    from mulligan.api.executor.executor import Executor
    from mulligan.api.job import Job
    from mulligan.api.runs import run
    from mulligan.api.types import AttemptResult, Diagnosis, Growth, JobResult, Policy, Resources, Rule, RunResult
    from mulligan.model.errors import MulliganError
    from mulligan.model.evidence import Cause
else:
    _NAMES_BY_MODULE = {
        "mulligan.api.attempts": ("Attempt", "attempts", "no_waits"),
        "mulligan.api.decorator": ("retry",),
        "mulligan.api.diagnose": ("diagnose",),
        "mulligan.api.executor.executor": ("Executor",),
        "mulligan.api.job": ("Job",),
        "mulligan.api.runs": ("run",),
        "mulligan.api.types": (
            "AttemptResult",
            "Diagnosis",
            "Growth",
            "JobResult",
            "Policy",
            "Resources",
            "Rule",
            "RunResult",
        ),
        "mulligan.model.evidence": ("Cause",),
        "mulligan.model.errors": ("MulliganError",),
    }

    def __getattr__(name):
        """Import a public name on its first use, and keep it for the next."""
        for module_name, names in _NAMES_BY_MODULE.items():
            if name in names:
                module = __import__(module_name, fromlist=names)
                globals()[name] = getattr(module, name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
