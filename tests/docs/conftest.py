import pytest

from tests.support.docs_runner import as_a_reader


@pytest.fixture
def server(tmp_path):
    with as_a_reader(tmp_path) as server:
        yield server
