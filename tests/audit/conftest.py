import pytest

from support.accounting import Accounting


@pytest.fixture
def slurm_history(tmp_path, monkeypatch):
    return Accounting(tmp_path, monkeypatch)
