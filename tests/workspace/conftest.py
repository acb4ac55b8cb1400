import pytest

from tests.support.lifeline import Lifeline


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


@pytest.fixture
def lifeline(workspace):
    line = Lifeline(workspace)
    yield line
    line.close()
