"""The tools of one agent, and the share of them that a definition gets."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import anyio.to_thread

from teamrunner.agents.definition import AgentDefinition
from teamrunner.calls.call import CURRENT, Call
from teamrunner.calls.executor import Resources
from teamrunner.core.errors import TeamConfigError
from teamrunner.tools.gate import Approver, Gate
from teamrunner.tools.permissions import Permissions
from teamrunner.tools.redaction import MASK, Mask
from teamrunner.tools.rules import BUILT_IN
from teamrunner.tools.tool import Tool
from teamrunner.tools.toolbox import Toolbox, ToolPool, is_wanted
from teamrunner.workspace.secrets import secret_values

if TYPE_CHECKING:
    from teamrunner.tools.builtin.reads import Reads
    from teamrunner.workspace.sandbox import Sandbox

_GOAL = re.compile(r"<(goal(?:-\d+)?)>\n.*?\n</\1>", re.DOTALL)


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

    async def _admit_checks(self, commands: Sequence[str]) -> None:
        if not await self.sandbox():
            await self.gate(None).admit_checks(commands)

    async def open(
        self,
        definition: AgentDefinition,
        workspace: Path | None,
        secrets: Collection[str],
        resources: Resources,
        *,
        keys: Collection[str] = (),
    ) -> "Outfit":
        """Connect, for one run, to whatever the definition may use.

        The workspace's secret values join the run's. No rule opens the providers' `keys`.
        """
        wanted = definition.tools

        def granted(name: str) -> bool:
            return wanted is None or name in wanted

        gate = self.gate(definition.permissions)
        own = {*BUILT_IN, *(tool.name for tool in self.pool.tools)}
        tools = list(self.pool.tools)
        if self.pool.servers and (wanted is None or not own.issuperset(wanted)):
            tools = await resources.hold(self.pool, self.pool.connect)
        tools = [tool for tool in tools if is_wanted(tool, wanted, own)]
        sandbox = await self.sandbox() if workspace and granted("bash") else None
        opened: set[str] = set()
        if workspace:
            searched = await resources.hold(Equipment, lambda: nullcontext(set[Path]()))
            if workspace not in searched:
                resources.secrets |= await anyio.to_thread.run_sync(secret_values, workspace)
                searched.add(workspace)
            if gate.opens_any:
                opened = await anyio.to_thread.run_sync(secret_values, workspace, gate.opens)
            writes = any(granted(name) and not gate.denies_all(name) for name in ("write", "edit"))
            if writes and self._admit_checks not in resources.check_gates:
                resources.check_gates.append(self._admit_checks)
        return Outfit(tools, granted, gate, sandbox, secrets, opened.difference(keys))


class Outfit:
    """Makes the toolbox for each call of one member.

    Attributes:
        hidden: The files that are kept from its commands.
    """

    def __init__(
        self,
        tools: Sequence[Tool],
        granted: Callable[[str], bool],
        gate: Gate,
        sandbox: "Sandbox | None",
        secrets: Collection[str],
        opened: Collection[str],
    ) -> None:
        self.hidden = gate.hidden_files()
        self._tools = tools
        self._granted = granted
        self._gate = gate
        self._sandbox = sandbox and sandbox.hiding(self.hidden)
        self._new_mask = partial(Mask, secrets, opened)
        self._masks: WeakKeyDictionary[Reads, Mask] = WeakKeyDictionary()

    def __call__(self, root: Path | None, reads: "Reads | None" = None) -> Toolbox:
        """Return one call's tools. Given the same `reads` again, the call goes on in a new root."""
        if root is None:
            call = CURRENT.get() if self._tools else None
            mask = self._new_mask(shown=bool(call and _was_shown_mask(call)))
            return Toolbox(self._tools, self._gate, mask)
        from teamrunner.tools.builtin import workspace_tools
        from teamrunner.tools.builtin.reads import Reads

        reads = reads or Reads()
        if reads not in self._masks:
            call = CURRENT.get()
            reads.recall(call._ask.steps if call and not call._files_kept else ())
            self._masks[reads] = self._new_mask(shown=bool(call and _was_shown_mask(call)))
        gate, mask = self._gate, self._masks[reads]
        built_in = workspace_tools(
            root, self._sandbox, gate.readable, opened=gate.opens_to_tools, reads=reads, mask=mask
        )
        chosen = [tool for tool in built_in if self._granted(tool.name)]
        return Toolbox([*chosen, *self._tools], gate, mask)


def _was_shown_mask(call: Call) -> bool:
    """Whether the mask came with a result, a check's output or a saved step, and not the job."""
    ask = call._ask
    goal = _GOAL.search(ask.prompt) if MASK in ask.prompt else None
    asked_for = (goal and MASK in goal[0]) or (ask.task and MASK in ask.task.description)
    results = (step["text"] for step in ask.steps if step["kind"] == "result")
    return (MASK in ask.prompt and not asked_for) or any(MASK in text for text in results)
