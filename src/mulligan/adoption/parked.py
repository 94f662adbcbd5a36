"""Finding and cancelling the jobs that have given up, and are kept in Slurm's queue because other jobs need them.

The ledger shows only that they failed, and their dependants need not be in it.
"""

from collections.abc import Collection

from mulligan.backends.slurm.commands import run_command
from mulligan.backends.slurm.requeue.queue import ask_queue
from mulligan.backends.slurm.requeue.schema import BACKEND
from mulligan.backends.slurm.requeue.tasks import Journal, Task
from mulligan.ledger.run_store import RunStore
from mulligan.model.states import JobState


def parked_tasks(store: RunStore) -> list[Task]:
    """Return a run's failed jobs that Slurm still holds, or raise SlurmCommandError. Slurm is asked only if need be."""
    held = [task for task in Journal(store.layout.backend(BACKEND), is_read_only=True).load() if task.is_held]
    failed = {job.name for job in store.jobs_in([JobState.FAILED])} if held else set()
    candidates = [task for task in held if task.name in failed]
    queue = ask_queue() if candidates else {}
    waiting = {(job_id, job.paths_digest) for job_id, job in queue.items() if job.is_pending}
    return [task for task in candidates if (task.id, task.current.paths) in waiting]


def cancel_parked(store: RunStore, names: Collection[str] | None) -> list[str]:
    """Take a run's parked jobs out of the queue, or only those with these names, and return their names."""
    tasks = [task for task in parked_tasks(store) if names is None or task.name in names]
    if tasks:
        run_command("scancel", *(task.id for task in tasks))
    return [task.name for task in tasks]
