import pytest

pytest.register_assert_rewrite("support")

from kubernetes_lab import cluster, kubernetes_lab  # noqa: E402, F401
from slurm_lab import new_slurm_lab, shared_slurm_lab, slurm  # noqa: E402, F401
from support import Project  # noqa: E402


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "it's a project"
    directory.mkdir()
    project = Project(directory)
    yield project
    project.close()


def pytest_collection_modifyitems(items):
    """The longest goes first, or it would be left to run alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_kills.py")
