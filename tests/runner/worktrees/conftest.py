import pytest

from tests.support.repositories import isolate, make_repository


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def repo(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    files = {"line.txt": "old\n", "src/a.txt": "a\n", "tests/t.txt": "t\n", ".gitignore": "deps/\n"}
    return make_repository(tmp_path / "my project", files)
