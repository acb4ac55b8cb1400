"""Which tools an agent has, which of them a session gets, and the toolbox of each call.

What only a workspace needs is imported on first use, to keep other agents light.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio.to_thread

from teamrunner.agents.definition import AgentDefinition, is_built_in_reviewer
from teamrunner.calls.call import ActiveCall, clock_stopped
from teamrunner.calls.executor import Resources
from teamrunner.calls.questions import ask_later
from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.events import WEB_SEARCH
from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.tools.permissions import (
    RUNNING_PYTHON,
    Approver,
    Gate,
    Permissions,
    bash_default,
)
from teamrunner.tools.redaction import MASK, Mask
from teamrunner.tools.tool import Tool
from teamrunner.tools.toolbox import CHANGE_FILES, Toolbox, ToolPool, ToolResult, is_wanted
from teamrunner.workspace.secrets import learn_secrets, secret_values

if TYPE_CHECKING:
    from teamrunner.tools.builtin.access import Reads
    from teamrunner.workspace.sandbox import Sandbox

# Ours, and what agent files call it.
_SEARCH_NAMES = (WEB_SEARCH, "WebSearch", "websearch", "web")
_GOAL = re.compile(r"<(goal(?:-\d+)?)>\n.*?\n</\1>", re.DOTALL)


class AgentTools:
    """The operator's tools, permissions and approver."""

    def __init__(
        self,
        tools: Iterable[object],
        permissions: Permissions | None,
        approver: Approver | None,
        network: bool,
    ) -> None:
        self._network = network
        self.pool = ToolPool(tools)
        self._permissions = permissions
        self._approver = approver
        self.asks_later = approver is ask_later
        # Made here, so that wrong arguments are refused before the first run starts.
        self._gate = Gate(permissions, None, approver)
        self._probed = False
        self._sandbox: Sandbox | None = None

    def extended(self, tools: Iterable[object]) -> "AgentTools":
        items = [*self.pool.tools, *self.pool.servers, *tools]
        return AgentTools(items, self._permissions, self._approver, self._network)

    def check_room_for_workspace_tools(self) -> None:
        for tool in self.pool.tools:
            if tool.name in BUILT_IN:
                raise TeamConfigError(
                    f'a workspace brings its own tool "{tool.name}"; '
                    "rename yours with @tool(name=...)"
                )

    async def open(
        self,
        definition: AgentDefinition,
        workspace: Path | None,
        resources: Resources,
        keys: Collection[str] = (),
    ) -> "SessionTools":
        """Connect, for one run, to whatever the definition may use.

        The workspace's secret values join the run's. No rule opens the providers' `keys`.
        """
        wanted = definition.tools
        built_in = {name for name in BUILT_IN if wanted is None or name in wanted}
        gate = Gate(self._permissions, definition.permissions, self._approver)
        own = {*BUILT_IN, *(tool.name for tool in self.pool.tools)}
        tools = list(self.pool.tools)
        if self.pool.servers and (wanted is None or not own.issuperset(wanted)):
            tools = await resources.hold(self.pool, self.pool.connect)
        tools = [tool for tool in tools if is_wanted(tool, wanted, own)]

        sandbox = await self._find_sandbox() if workspace and "bash" in built_in else None
        if is_built_in_reviewer(definition):
            # Its shell is ours, and no reason for a review to wait for a person.
            tools = [tool for tool in tools if tool.name != "bash"]
            if not (workspace and _runs_unasked(gate, sandbox)):
                built_in.discard("bash")
        opened: set[str] = set()
        if workspace:
            await learn_secrets(workspace, resources)
            if gate.opens_any:
                opened = await anyio.to_thread.run_sync(secret_values, workspace, gate.opens)
            writes = any(not gate.denies_all(name) for name in built_in & {"write", "edit"})
            if writes and self._admit_checks not in resources.check_gates:
                resources.check_gates.append(self._admit_checks)
        sandbox = sandbox and sandbox.hiding(gate.hidden_files())
        return SessionTools(tools, built_in, gate, sandbox, resources.secrets, opened - {*keys})

    async def shell_alone(self, tools: "SessionTools") -> "SessionTools | None":
        """Return a session's tools for a folder that is made for one call, if it may use one."""
        if not ((sandbox := await self._find_sandbox()) and _runs_unasked(tools.gate, sandbox)):
            return None
        return replace(tools, built_in={"bash"}, sandbox=sandbox.hiding(tools.gate.hidden_files()))

    async def _find_sandbox(self) -> "Sandbox | None":
        if not self._probed:
            from teamrunner.workspace.sandbox import find_sandbox

            found = await find_sandbox()
            self._sandbox, self._probed = found and replace(found, has_network=self._network), True
        return self._sandbox

    async def _admit_checks(self, commands: Sequence[str]) -> None:
        if not await self._find_sandbox():
            await self._gate.admit_checks(commands)


@dataclass(frozen=True, slots=True)
class SessionTools:
    """What one session may use in one run.

    Attributes:
        tools: The user's and the MCP servers'.
        built_in: The names of the file and shell tools that it gets in a workspace.
        secrets: The run's secret values, which may grow.
        opened: Those among them that an allow rule shows to this session.
    """

    tools: Sequence[Tool]
    built_in: Collection[str]
    gate: Gate
    sandbox: "Sandbox | None"
    secrets: Collection[str]
    opened: Collection[str]

    def may_have(self, name: str) -> bool:
        """Whether a tool of ours may join these: no rule denies it, and none has its name."""
        return not (self.gate.denies_all(name) or any(tool.name == name for tool in self.tools))

    def may_search(self, wanted: Collection[str] | None) -> bool:
        """Whether it gets the provider's search, which runs there, where nobody can be asked."""
        barred = (
            not self.may_have(name) or self.gate.asks_all(name, default="allow")
            for name in _SEARCH_NAMES
        )
        return (wanted is None or not set(_SEARCH_NAMES).isdisjoint(wanted)) and not any(barred)

    def for_reading(self) -> "SessionTools":
        """Return these with a shell that cannot write or, if there is no sandbox, with none."""
        if self.sandbox:
            return replace(self, sandbox=self.sandbox.for_reading())
        return replace(self, built_in={*self.built_in} - {"bash"})

    def command_test(self) -> Callable[[str], bool] | None:
        """Return a test of whether `bash` would run a line unasked, or `None` if it never would."""
        default = bash_default(self.sandbox)
        if self.gate.asks_all("bash", default=default):
            return None
        return partial(self.gate.allows_command, default=default)

    def toolbox(self, root: Path | None, call: ActiveCall | None = None) -> Toolbox:
        """Make the toolbox for one call. It remembers what that call has read and been shown."""
        mask = Mask(self.secrets, self.opened, shown=bool(call and _was_shown_mask(call)))
        if root is None and not (call and call.make_copy):
            return Toolbox(self.tools, self.gate, mask)
        from teamrunner.tools.builtin import workspace_tools
        from teamrunner.tools.builtin.access import Reads, Workspace

        gate, reads = self.gate, Reads()
        if call:
            reads.recall(call.request.steps)

        def tools_in(folder: Path) -> list[Tool]:
            workspace = Workspace(folder, gate.readable, gate.opens_to_tools, reads, mask)
            ours = workspace_tools(workspace, self.sandbox)
            return [*(tool for tool in ours if tool.name in self.built_in), *self.tools]

        tools = tools_in(root) if root else self.tools
        if call and call.make_copy:
            box: Toolbox = _CopyOnWrite(tools, gate, mask, call, reads, tools_in if root else None)
        else:
            box = Toolbox(tools, gate, mask)
        box.newly_seen = reads.unsaved
        return box


class _CopyOnWrite(Toolbox):
    """Reads the user's folder itself, until the first tool call that could change a file.

    `tools_in` makes the tools anew for the copy, if any of them work in a folder.
    """

    def __init__(
        self,
        tools: Iterable[Tool],
        gate: Gate,
        mask: Mask,
        call: ActiveCall,
        reads: "Reads",
        tools_in: Callable[[Path], list[Tool]] | None,
    ) -> None:
        super().__init__(tools, gate, mask)
        self._served, self._reads, self._tools_in = call, reads, tools_in
        self._copying = anyio.Lock()

    async def run(self, name: str, arguments_json: str) -> ToolResult:
        only_reads = self._tools_in and name in BUILT_IN and name not in CHANGE_FILES
        if not only_reads and any(schema.name == name for schema in self.schemas):
            async with self._copying:
                if changed := await self._move_to_copy():
                    return ToolResult(
                        f"Not run: {listed(changed)} may have changed since you read them. "
                        "Read again what you rely on, and then repeat the call.",
                        is_error=True,
                    )
        return await super().run(name, arguments_json)

    async def _move_to_copy(self) -> list[str]:
        """Return the files that were read before, and that differ in the copy."""
        call = self._served
        if call.make_copy is None:
            return []
        with clock_stopped():
            copy = await call.make_copy()
        call.workspace, call.make_copy = copy, None
        if self._tools_in:
            self._tools = {tool.name: tool for tool in self._tools_in(copy)}
        return await anyio.to_thread.run_sync(self._reads.changed, copy)


def _runs_unasked(gate: Gate, sandbox: "Sandbox | None") -> bool:
    if gate.denies_all("bash"):
        return False
    asks = gate.asks_all("bash", default=bash_default(sandbox))
    return not asks or gate.grants_command(RUNNING_PYTHON)


def _was_shown_mask(call: ActiveCall) -> bool:
    """Whether the mask came with a result, a check's output or a saved step, and not the job."""
    request = call.request
    if any(MASK in step["text"] for step in request.steps if step["kind"] == "result"):
        return True
    if any("masked" in step for step in request.steps):
        return True
    if MASK not in request.prompt:
        return False
    goal = _GOAL.search(request.prompt)
    return not ((goal and MASK in goal[0]) or (request.task and MASK in request.task.description))
