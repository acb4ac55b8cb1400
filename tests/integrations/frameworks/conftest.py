import pytest

from teamrunner.integrations import adapter
from tests.support.frameworks import FRAMEWORKS
from tests.support.model_server import ModelServer


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(adapter, "OUTAGE_PAUSES_SECONDS", (0, 0))


@pytest.fixture
def server(monkeypatch):
    """The mock, which every client finds through the environment. No trace is uploaded."""
    with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "a-key-for-the-mock")
        monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        for prefix in ("LANGSMITH", "LANGCHAIN"):
            monkeypatch.setenv(f"{prefix}_TRACING_V2", "false")
            monkeypatch.delenv(f"{prefix}_TRACING", raising=False)
        yield server


@pytest.fixture
async def make(server):
    """Give a framework by its name, and close its clients after the test."""
    import openai

    async with openai.AsyncOpenAI(max_retries=0) as client:
        yield lambda name: FRAMEWORKS[name](client)


@pytest.fixture(params=FRAMEWORKS)
def framework(request, make):
    return make(request.param)
