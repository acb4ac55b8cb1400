import pytest

from teamrunner.agents.registry import AgentRegistry


@pytest.fixture
def load(tmp_path):
    """Save a file and load it alone."""

    def save_and_load(text, name="agent.md"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return AgentRegistry().load(path)

    return save_and_load


@pytest.fixture
def agent(load):
    """The definition that a Markdown header gives."""

    def read(header, name="agent.md"):
        report = load(f"---\n{header}\n---\nDo it.\n", name)
        assert report.skipped == ()
        (definition,) = report.loaded
        return definition

    return read


@pytest.fixture
def refusal(load):
    """Why a file gives no definition."""

    def cause(text, name="agent.md"):
        report = load(text, name)
        assert report.loaded == ()
        (skipped,) = report.skipped
        return skipped.cause

    return cause
