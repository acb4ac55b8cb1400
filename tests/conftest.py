import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def no_real_providers(monkeypatch):
    """Keep a developer's own keys and endpoints out of every test."""
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_ENDPOINT")) and not name.startswith("HF_"):
            monkeypatch.delenv(name)
    monkeypatch.delenv("OLLAMA_HOST", raising=False)
    monkeypatch.delenv("TEAMRUNNER_MODEL", raising=False)


@pytest.fixture
def require():
    """Skip a test whose real component is missing, or fail it in CI."""

    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")

    return check


@pytest.fixture
def outside_data():
    """Find a folder of third-party test inputs, which the project does not ship."""

    def find(name):
        root = os.environ.get("TEAMRUNNER_TEST_DATA")
        if not root or not (Path(root) / name).is_dir():
            pytest.skip(f"set TEAMRUNNER_TEST_DATA to a folder that holds {name}/")
        return Path(root) / name

    return find
