import gc
import logging
import os
import re
import sys
from pathlib import Path
from uuid import uuid4

import platformdirs
import pytest
import structlog
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# At the usual 700, the collector goes over the imported frameworks again and again.
gc.set_threshold(20_000)


def pytest_ignore_collect(collection_path, config):
    """The quick tier does not import a file that is all slow, nor the libraries that it needs."""
    if config.option.markexpr == "not slow" and collection_path.match("test_*.py"):
        source = collection_path.read_text(encoding="utf-8")
        if re.search(r"^pytestmark = .*\bpytest\.mark\.slow\b", source, re.MULTILINE):
            return True
    return None


def pytest_collection_finish():
    """Modules and tests last as long as the process, so the collector need not look at them."""
    gc.freeze()


@pytest.fixture(params=["asyncio", pytest.param("trio", marks=pytest.mark.slow)])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def no_real_providers(monkeypatch):
    """Keep a developer's own keys, endpoints and databases out of every test."""
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_ENDPOINT")) and not name.startswith("HF_"):
            monkeypatch.delenv(name)
        if re.match(
            "OPENAI_|ANTHROPIC_|AZURE_|OLLAMA_|PG|AWS_|GOOGLE_|CLAUDE_|CODEX_|GEMINI_", name
        ):
            monkeypatch.delenv(name, raising=False)
    # Or the clouds' libraries would look for a machine's own credentials on the network.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    for name in ("TEAMRUNNER_MODEL", "DATABASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def logging_as_it_was(monkeypatch):
    """The command takes over the logs of its process, which may be ours."""
    monkeypatch.setattr(logging, "lastResort", logging.lastResort)
    monkeypatch.setattr("teamrunner.calls.log.show_warning", None)
    yield
    structlog.reset_defaults()


def move_user_data(patch, folder):
    patch.setenv("XDG_DATA_HOME", str(folder))
    patch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA", str(folder))


@pytest.fixture(scope="session", autouse=True)
def no_real_user_data(tmp_path_factory):
    """Keep journals and worktrees out of the developer's data folder, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "win32" and not os.environ.get("TEAMRUNNER_CACHE"):
            # There the cache of models lies in the data folder, and would move with it.
            patch.setenv("TEAMRUNNER_CACHE", platformdirs.user_cache_dir("teamrunner"))
        move_user_data(patch, folder := tmp_path_factory.mktemp("data"))
        yield folder


@pytest.fixture(autouse=True)
def own_user_data(no_real_user_data, monkeypatch):
    """Let no test find another's runs. The folder is made by whatever first writes to it."""
    move_user_data(monkeypatch, no_real_user_data / uuid4().hex[:12])


@pytest.fixture(scope="session")
def require():
    """Skip a test whose real component is missing, or fail it in CI."""

    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")

    return check


@pytest.fixture(scope="session")
def postgres_server(require):
    """One server for this process's tests. A test that stops a server starts its own."""
    from tests.support.postgres import Server, program

    require(program("initdb") and os.name == "posix", "Postgres")
    with Server() as server:
        yield server


@pytest.fixture
def postgres_dsn(postgres_server):
    """The address of an empty database."""
    yield (dsn := postgres_server.new_database())
    postgres_server.drop_database(dsn)


@pytest.fixture
def pgbouncer_dsn(postgres_server, require):
    """The address of an empty database, behind a pooler in transaction mode."""
    from tests.support.postgres import program

    require(program("pgbouncer"), "pgbouncer")
    yield (dsn := postgres_server.new_database(pooled=True))
    postgres_server.drop_database(dsn)


@pytest.fixture
def outside_data():
    """Find a folder of third-party test inputs, which the project does not ship."""

    def find(name):
        root = os.environ.get("TEAMRUNNER_TEST_DATA")
        if not root or not (Path(root) / name).is_dir():
            pytest.skip(f"set TEAMRUNNER_TEST_DATA to a folder that holds {name}/")
        return Path(root) / name

    return find
