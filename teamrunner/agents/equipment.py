"""The tools of one agent, and the share of them that a definition gets."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from teamrunner.agents.definition import AgentDefinition
from teamrunner.calls.executor import Resources
from teamrunner.core.errors import TeamConfigError
from teamrunner.tools.gate import Approver, Gate
from teamrunner.tools.permissions import Permissions
from teamrunner.tools.pool import ToolPool
from teamrunner.tools.rules import BUILT_IN
from teamrunner.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from teamrunner.workspace.sandbox import Sandbox

# Gives the toolbox for a call's workspace.
Outfit = Callable[[Path | None], Toolbox]


class Equipment:
    """The operator's tools, permissions and approver.

    What only a workspace needs is imported on first use, to keep other agents light.
    """

    def __init__(
        self, tools: Iterable[object], permissions: Permissions | None, approver: Approver | None
    ) -> None:
        self.pool = ToolPool(tools)
        self._permissions = permissions
        self._approver = approver
        self.gate(None)  # Wrong arguments are refused here, not when the first run starts.
        self._probed = False
        self._sandbox: Sandbox | None = None

    def gate(self, narrowing: Permissions | None) -> Gate:
        return Gate(self._permissions, narrowing, self._approver)

    def check_room_for_workspace_tools(self) -> None:
        for tool in self.pool.tools:
            if tool.name in BUILT_IN:
                raise TeamConfigError(
                    f'a workspace brings its own tool "{tool.name}"; '
                    "rename yours with @tool(name=...)"
                )

    async def sandbox(self) -> "Sandbox | None":
        if not self._probed:
            from teamrunner.workspace.sandbox import find_sandbox

            self._sandbox, self._probed = await find_sandbox(), True
        return self._sandbox

    async def command_gate(self, definition: AgentDefinition) -> Callable[[str], bool] | None:
        """Return a test of whether `bash` would run a line unasked, or `None` if it never would."""
        from teamrunner.tools.builtin import bash_default

        gate, default = self.gate(definition.permissions), bash_default(await self.sandbox())
        if gate.asks_all("bash", default=default):
            return None
        return partial(gate.allows_command, default=default)

    async def open(
        self,
        definition: AgentDefinition,
        workspace: Path | None,
        secrets: Collection[str],
        resources: Resources,
    ) -> Outfit:
        """Connect, for one run, to whatever the definition may use."""
        wanted = definition.tools

        def granted(name: str) -> bool:
            return wanted is None or name in wanted

        gate = self.gate(definition.permissions)
        own = {*BUILT_IN, *(tool.name for tool in self.pool.tools)}
        tools = list(self.pool.tools)
        if self.pool.servers and (wanted is None or not own.issuperset(wanted)):
            tools = await resources.hold(self.pool, self.pool.connect)
        sandbox = await self.sandbox() if workspace and granted("bash") else None

        def toolbox(root: Path | None) -> Toolbox:
            built_in = []
            if root:
                from teamrunner.tools.builtin import workspace_tools

                built_in = workspace_tools(root, sandbox, gate.readable)
            chosen = [tool for tool in (*built_in, *tools) if granted(tool.name)]
            return Toolbox(chosen, gate, secrets=secrets)

        usual = toolbox(workspace)
        return lambda root: usual if root == workspace else toolbox(root)
