"""`mulligan share`, which lets a Unix group read how the runs stand."""

import grp
import os
import shlex
import stat

import click

from mulligan.cli import options, terminal
from mulligan.cli.lookup import open_ledger, require_nearby
from mulligan.ledger import sharing
from mulligan.ledger.ledger import Ledger
from mulligan.model.errors import InputError
from mulligan.model.paths import path_and_parents


@click.command()
@click.argument("group", required=False)
@click.option("--off", is_flag=True, help="Make the runs private again, and delete what was shared.")
@options.state
def share(group: str | None, off: bool, state: str | None) -> None:
    """Let a Unix group read the status and the masked evidence of this state directory's runs, and of later ones.

    Its members can then use status, why, runs and report. They can change nothing, and cannot read logs, commands or
    variables. Without GROUP, this says who can read them now.

    \b
    Examples:
      mulligan share oncall
      mulligan share --off
    """
    if group and off:
        raise InputError("Give a group or --off, but not both.")
    with open_ledger(state, make_room=off) as ledger:
        if group:
            require_nearby(ledger, ledger.runs(), "share", state)
            _start(ledger, _find_group(group))
        elif off:
            with ledger.transaction():
                sharing.stop(ledger.directory)
        _describe(ledger.directory)


def _find_group(name: str) -> grp.struct_group:
    """Return the group with this name or id, if this user may give files to it."""
    try:
        group = grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
    except (KeyError, OverflowError):
        raise InputError(f'There is no group "{name}". `id -Gn` lists yours.') from None
    if os.geteuid() and group.gr_gid not in (os.getegid(), *os.getgroups()):
        raise InputError(f'You can share only with a group that you are in, and "{name}" is not. `id -Gn` lists them.')
    return group


def _start(ledger: Ledger, group: grp.struct_group) -> None:
    with ledger.transaction():
        sharing.start(ledger.directory, group.gr_gid)
        for run in ledger.runs():
            sharing.publish(ledger.store_of(run))


def _describe(state: str) -> None:
    """Say who can read the runs, and what still stands in their way."""
    group_id = sharing.group_of(state)
    if group_id is None:
        terminal.show(f"The runs in {state} are private.")
        return
    name = _name_of(group_id)
    terminal.show(f'The group "{name}" can read the status of the runs in {state}, with:')
    terminal.show(f"  mulligan status --state {shlex.quote(state)}", wrap=False)
    if not os.path.isdir(sharing.shared_directory(state)):
        terminal.say(f"But what was shared is gone. To write it again: mulligan share {shlex.quote(name)}")
    for directory in filter(None, path_and_parents(os.path.dirname(state))):
        status = os.stat(directory)
        if not status.st_mode & (stat.S_IXGRP if status.st_gid == group_id else stat.S_IXOTH):
            terminal.say(f"But they must be able to pass through {directory}, which its mode does not allow.")


def _name_of(group_id: int) -> str:
    try:
        return grp.getgrgid(group_id).gr_name
    except KeyError:
        return str(group_id)
