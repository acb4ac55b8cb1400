import pytest

from teamrunner.tools.builtin import workspace_tools
from teamrunner.tools.builtin.access import Workspace
from teamrunner.tools.tool import call_tool


@pytest.fixture
def root(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


@pytest.fixture
def put(root):
    def make(name, content=""):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return make


@pytest.fixture
def call(root):
    """Call a tool as a model would, with tools made afresh, as each executor call makes them."""

    async def run(name, /, *, sandbox=None, readable=lambda path: True, **arguments):
        tool = next(
            t for t in workspace_tools(Workspace(root, readable), sandbox) if t.name == name
        )
        return await call_tool(tool, tool._validate(arguments))

    return run
