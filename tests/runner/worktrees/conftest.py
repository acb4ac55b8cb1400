import pytest

from tests.support.repositories import small_project


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def repo(monkeypatch, tmp_path):
    return small_project(monkeypatch, tmp_path)
