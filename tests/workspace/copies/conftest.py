import shutil

import pytest

from teamrunner import SQLiteStore
from tests.support.copies import LINES
from tests.support.repositories import put, small_project


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def repo(monkeypatch, tmp_path):
    return small_project(monkeypatch, tmp_path)


@pytest.fixture(params=["git", "plain"])
def folder(request, repo):
    put(repo, {"line.txt": LINES, "untracked.txt": "mine\n"})
    if request.param == "plain":
        shutil.rmtree(repo / ".git")
    return repo


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")
