import pytest

from teamrunner.workspace.sandbox import find_sandbox
from tests.support.repositories import isolate, make_repository, put

FILES = {
    "a.txt": "one\ntwo\nthree\n",
    "src/b.txt": "b\n",
    "tests/test_a.txt": "expected\n",
    ".gitignore": "*.log\nnode_modules/\n.venv/\n",
}


@pytest.fixture(autouse=True)
def own_git_settings(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


@pytest.fixture
def repo(tmp_path, own_git_settings):
    return make_repository(tmp_path / "my project", FILES)


@pytest.fixture
def passes():
    async def verify(path):
        return None

    return verify


@pytest.fixture
def work():
    async def do(run, task_id, files, **options):
        put(await run.workspace(task_id, **options), files)
        return await run.snapshot(task_id)

    return do


@pytest.fixture
def sandbox_if(require):
    async def find(wanted=True):
        sandbox = await find_sandbox() if wanted else None
        require(sandbox or not wanted, "bubblewrap")
        return sandbox

    return find


@pytest.fixture
def anyio_backend():
    return "asyncio"
