"""Handing a run to a controller in another process, which is `mulligan resume` with a hidden option."""

import os
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from mulligan import debug, detached
from mulligan.cli import terminal
from mulligan.cli.foreground import RunOptions, show_outcome
from mulligan.cli.hints import Hints
from mulligan.cli.views import status
from mulligan.cli.views.progress import NamedProgress
from mulligan.engine.graph import JobNode
from mulligan.engine.open_run import OpenRun
from mulligan.ledger.ledger import Ledger
from mulligan.ledger.run_store import RunStore
from mulligan.model.errors import StateError
from mulligan.model.states import JobState
from mulligan.private_files import open_privately


def controller_arguments(store: RunStore, quiet: bool) -> list[str]:
    """Return the arguments of a `mulligan` command that becomes this run's controller."""
    switches = {"--quiet": quiet, "--verbose": debug.is_on()}
    arguments = ["resume", "--in-process", f"--state={store.state_directory}", f"--run=id:{store.id}"]
    return arguments + [switch for switch, is_given in switches.items() if is_given]


def detach(run: OpenRun, options: RunOptions) -> int:
    """Give an open run to a controller that goes on after logout, and return the exit status once that has accepted it.

    The controller has accepted the run when it has taken its first step. If it exits instead, its messages and its
    status are this command's.
    """
    store = run.store
    run.close()
    log_path = store.layout.controller_log
    read_end, write_end = os.pipe()
    arguments = [*controller_arguments(store, quiet=False), f"--accepted-fd={write_end}"]
    # The log is opened first, since a new run that is refused is removed with all of its files.
    with open(read_end, "rb", buffering=0) as pipe, open(log_path, "a+b", opener=open_privately) as log:
        try:
            controller = detached.start(arguments, log_path, os.getcwd(), pass_fds=[write_end])
        finally:
            os.close(write_end)
        is_accepted = pipe.read(1)
        exit_status = 0 if is_accepted else controller.wait()
        has_failed = exit_status not in (0, 1) or (exit_status and not store.run().ended)
        messages = log.read().decode(errors="replace").splitlines()
    if messages and (has_failed or not options.quiet):
        terminal.say(*messages)
    if exit_status < 0:
        raise StateError(f'The controller of "{store.name}" was killed by signal {-exit_status} as it started.')
    if has_failed:
        return exit_status
    if not is_accepted:
        return show_outcome(run, options)
    _announce(run.ledger, store, options)
    return 0


def _announce(ledger: Ledger, store: RunStore, options: RunOptions) -> None:
    """Say how to watch and to stop a run that has been detached."""
    hints = Hints(ledger, store)
    steps = [("Watch it:", hints.command("status --watch")), ("Stop it:", hints.command("cancel"))]
    if store.run().source.is_single_command:
        steps.insert(0, ("Its output:", hints.command("logs --follow")))
    if not options.quiet:
        steps.append(("Its controller's log:", store.layout.controller_log))
        terminal.say(f'"{store.name}" is running in the background, and goes on after you log out.')
        terminal.say(*map(str.rstrip, terminal.align_columns(steps, indent="")))
    if options.as_json:
        status.show_json(store)


class DetachedProgress(NamedProgress):
    """An observer that prints progress, and tells the command that waits in `detach` when the run is under way."""

    def __init__(self, run_name: str, job_count: int, accepted_fd: int) -> None:
        super().__init__(run_name, job_count)
        os.set_inheritable(accepted_fd, False)  # A supervisor that held it would keep that command waiting.
        self._accepted_fd = accepted_fd
        self.has_accepted = False

    def on_tick(self, counts: Counter[JobState], live: Collection[JobNode]) -> None:
        if not self.has_accepted:
            self.has_accepted = True
            with suppress(BrokenPipeError):
                os.write(self._accepted_fd, b"\n")
            os.close(self._accepted_fd)
        super().on_tick(counts, live)
