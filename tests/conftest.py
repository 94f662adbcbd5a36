import gc
import re
import signal

import pytest

pytest.register_assert_rewrite("support")

from support import Project  # noqa: E402
from support.kubernetes_lab import cluster, kubernetes_lab  # noqa: E402, F401
from support.kubernetes_storage import bucket, volume  # noqa: E402, F401
from support.release import released, released_code  # noqa: E402, F401
from support.slurm_lab import new_slurm_lab, shared_slurm_lab, slurm  # noqa: E402, F401

LONG_FILES = ("test_kills.py", "test_on_slurm.py", "test_night.py")
LONG_TESTS = re.compile(
    "that_of_a_clean_run|timeout_is_held|time_limits_grow|slurmctld_forgets|site_without_accounting"
)


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "it's a project"
    directory.mkdir()
    project = Project(directory)
    yield project
    project.close()


def pytest_configure():
    """`nohup` and `&` have some signals ignored. The commands under test would inherit that, but not a handler."""
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number is signal.SIGINT else lambda *_: None)


def pytest_collection_finish():
    gc.freeze()  # The SDKs would be walked at every collection.


def pytest_collection_modifyitems(items):
    """The longest go first, or they would be left to run alone at the end."""
    items.sort(key=lambda item: item.path.name not in LONG_FILES and not LONG_TESTS.search(item.name))
