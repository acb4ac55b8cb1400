"""The built-in executor."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio.to_thread

from teamrunner.agents.clients import Clients
from teamrunner.agents.conversation import Conversation
from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.discreet import DiscreetClient
from teamrunner.agents.equipment import Equipment, Outfit
from teamrunner.agents.options import PromptSlots, TeamMemberOptions
from teamrunner.agents.steps import Steps
from teamrunner.agents.tool_calls import IN_A_TOOL_OF, READ_CUT, ToolCalls
from teamrunner.calls.call import CURRENT, Call, clock_stopped
from teamrunner.calls.executor import BuiltinExecutor, Opened, Resources
from teamrunner.calls.interception import keep_secret
from teamrunner.core.commands import CallRequest, Purpose
from teamrunner.core.errors import UnfinishedError, listed
from teamrunner.llm.intercepted import model_name
from teamrunner.llm.protocol import LLMClient, LLMRequest, RefusalError
from teamrunner.tools.rules import BUILT_IN
from teamrunner.tools.toolbox import CHANGE_FILES, Toolbox, ToolResult

DEFAULT_MAX_STEPS = 50
# Without the folder's own path, so that all copies of a project share a provider's prompt cache.
_IN_A_WORKSPACE = 'You work in a project folder. Give paths relative to it: "." is its top.'


class AgentSession(BuiltinExecutor):
    """A definition at work on a model. Only `Agent.session_for_agent` makes one.

    Attributes:
        definition: What it was made from.
        workspace: The folder that its file and shell tools work in, if any.
    """

    _asks_for_copy = True

    def __init__(
        self,
        definition: AgentDefinition,
        workspace: Path | None,
        options: TeamMemberOptions,
        clients: Clients,
        equipment: Equipment,
        request: LLMRequest,
    ) -> None:
        self.definition = definition
        self.workspace = workspace
        # Unless it is known to be shared, since a retry elsewhere would not find the files.
        self._own_workspace = workspace is not None
        self._clients = clients
        self._equipment = equipment
        self._max_steps = options.max_steps or definition.max_steps or DEFAULT_MAX_STEPS
        slots = options.prompt_slots or PromptSlots()
        self._request = replace(request, system=slots._around(definition.prompt))
        if options.model is None:
            self._first = clients.for_definition(definition.model)
        else:
            self._first = clients.get(options.model)
        self._later = (
            self._first if options.escalate_to is None else clients.get(options.escalate_to)
        )

    async def execute(self, prompt: str) -> str:
        """Answer one prompt, in a fresh conversation, so that calls may overlap.

        Outside a run and `async with agent:`, connections last for this call alone.

        Raises:
            LLMError: The model gave no whole answer.
            UnfinishedError: In a worker's executor, it ran out of steps or kept repeating itself.
            FatalError: A tool raised it, or no call of the model can succeed.
            TeamConfigError: An MCP server or a local model did not start.
        """
        # A run never calls this. A tool or a wrapper may, many times in one call of the run's.
        async with Resources() as resources:
            return await (await self._open(resources, saves_steps=False)).execute(prompt)

    async def _open(self, resources: Resources, *, saves_steps: bool = True) -> Opened:
        for client in (self._first, self._later):
            await self._clients.open(client, resources)
        # One set for the run, since a member's tool may come across another agent's key.
        secrets = resources.secrets
        secrets |= (keys := self._clients.keys(self._first, self._later) - {""})
        keep_secret(secrets)
        outfit = await self._equipment.open(
            self.definition, self.workspace, secrets, resources, keys=keys
        )
        usual = outfit(self.workspace)
        tools = tuple(schema.name for schema in usual.schemas)
        request = self._request
        if self.workspace and not set(tools).isdisjoint(BUILT_IN):
            request = replace(request, system=f"{request.system}\n\n{_IN_A_WORKSPACE}".lstrip("\n"))

        refusals: dict[object, str] = {}

        async def execute(prompt: str) -> str:
            call, workspace = CURRENT.get(), self.workspace
            # A tool may ask a question of its own, to which nothing of the run's call applies.
            ask = call._ask if call and call._ask is not IN_A_TOOL_OF.get() else None
            if call and call._ask.prompt in prompt:
                workspace = workspace and (call.workspace or workspace)
            elif call and call.workspace and workspace:
                from teamrunner.workspace.layout import stand_in

                # But from a task's worktree, nobody reaches the user's checkout.
                workspace = await anyio.to_thread.run_sync(stand_in, workspace, call.workspace)
            client = self._later if ask and ask.attempt > 1 else self._first
            subject = (id(client), _subject_of(prompt, ask))
            if subject in refusals:
                raise RefusalError(refusals[subject])
            cuts = {name: text for name, text in ask.cuts.items() if name in prompt} if ask else {}
            if call and call._make_copy:
                toolbox: Toolbox = _CopyOnWrite(outfit, workspace, call)
            else:
                toolbox = outfit(workspace)
            calls = ToolCalls(toolbox, cuts, _context_of(client))
            basis = (getattr(client, "model", None), request.system, calls.schemas, prompt)
            steps = Steps(call if saves_steps and calls.schemas else None, calls.redact, basis)
            if call and call._host.streams and secrets:
                client = DiscreetClient(client, secrets)
            conversation = Conversation(client, request, calls, prompt, steps)
            try:
                answer = await conversation.answer(self._max_steps, _schema_for(prompt, ask))
            except RefusalError as error:
                # Later on, it may have been a tool's result that was refused.
                if not conversation.begun:
                    refusals[subject] = str(error)
                raise
            if ask and ask.purpose is Purpose.WORK and conversation.stopped:
                raise UnfinishedError(conversation.stopped, answer)
            return answer

        runs_commands = self.workspace and "bash" in tools
        may_run = await self._equipment.command_gate(self.definition) if runs_commands else None
        models = (self._first, self._later)
        return Opened(
            execute,
            tools,
            models,
            may_run,
            context_tokens=min(filter(None, map(_context_of, models)), default=None),
            reads_cuts=self._max_steps > 1 and READ_CUT not in tools,
            writes=usual.may_write(),
            hidden=outfit.hidden,
        )

    def __repr__(self) -> str:
        return f"<AgentSession {self.definition.name!r} on {model_name(self._first)}>"


class _CopyOnWrite(Toolbox):
    """Reads the user's folder itself, until the first tool call that could change a file."""

    def __init__(self, outfit: Outfit, root: Path | None, call: Call) -> None:
        from teamrunner.tools.builtin.reads import Reads

        self._reads, self._turn = Reads(), anyio.Lock()
        self._outfit, self._root, self._served = outfit, root, call
        self._current = outfit(root, self._reads)
        self.schemas = self._current.schemas

    def redact(self, text: str) -> str:
        return self._current.redact(text)

    async def run(self, name: str, arguments_json: str) -> ToolResult:
        only_reads = self._root and name in BUILT_IN and name not in CHANGE_FILES
        if not only_reads and any(schema.name == name for schema in self.schemas):
            async with self._turn:
                if changed := await self._move_to_copy():
                    return ToolResult(
                        f"Not run: {listed(changed)} may have changed since you read them. "
                        "Read again what you rely on, and then repeat the call.",
                        is_error=True,
                    )
        return await self._current.run(name, arguments_json)

    async def _move_to_copy(self) -> list[str]:
        call = self._served
        if call._make_copy is None:
            return []
        with clock_stopped():
            copy = await call._make_copy()
        call.workspace, call._make_copy = copy, None
        self._current = self._outfit(self._root and copy, self._reads)
        return await anyio.to_thread.run_sync(self._reads.changed, copy)


def _context_of(client: LLMClient) -> int | None:
    tokens = getattr(client, "context_tokens", None)
    return tokens if isinstance(tokens, int) and tokens > 0 else None


def _subject_of(prompt: str, ask: CallRequest | None) -> object:
    """Name what is asked. A retry's prompt will not do, as it also tells of the last failure."""
    if ask is None or ask.task is None:
        return prompt
    return ask.task.id if ask.purpose is Purpose.WORK else (ask.task.id, ask.attempt)


def _schema_for(prompt: str, ask: CallRequest | None) -> dict[str, Any] | None:
    """Return the call's schema if the prompt, which an executor may have edited, asks for it."""
    if ask is None or (schema := ask.output_schema) is None:
        return None
    keys, text = schema.get("required") or schema.get("properties"), prompt.casefold()
    named = keys and all(f'"{key}"'.casefold() in text for key in keys)
    return schema if named or ask.prompt in prompt else None
