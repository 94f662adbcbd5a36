"""Starting a command that outlives its caller."""

import os
import stat

from mulligan import __version__, detached


def test_a_detached_command_has_its_own_session_and_appends_to_a_private_log(tmp_path):
    (tmp_path / "click.py").write_text("raise SystemExit('shadowed')")
    log = tmp_path / "log"
    for _ in range(2):
        with detached.start(["--version"], str(log), str(tmp_path)) as process:
            assert os.getsid(process.pid) == process.pid
    assert log.read_text() == f"mulligan {__version__}\n" * 2
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
