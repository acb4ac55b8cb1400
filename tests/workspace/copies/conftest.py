import shutil

import pytest

from teamrunner import SQLiteStore
from tests.support.copies import LINES
from tests.support.repositories import isolate, make_repository, put


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def repo(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    files = {"line.txt": "old\n", "src/a.txt": "a\n", "tests/t.txt": "t\n", ".gitignore": "deps/\n"}
    return make_repository(tmp_path / "my project", files)


@pytest.fixture(params=["git", "plain"])
def folder(request, repo):
    put(repo, {"line.txt": LINES, "untracked.txt": "mine\n"})
    if request.param == "plain":
        shutil.rmtree(repo / ".git")
    return repo


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")
