"""The built-in executor."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import anyio.to_thread

from teamrunner.agents.clients import Clients
from teamrunner.agents.conversation import Conversation
from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.discreet import DiscreetClient
from teamrunner.agents.equipment import Equipment
from teamrunner.agents.options import PromptSlots, TeamMemberOptions
from teamrunner.agents.steps import Steps
from teamrunner.calls.call import CURRENT
from teamrunner.calls.executor import BuiltinExecutor, Opened, Resources
from teamrunner.calls.interception import keep_secret
from teamrunner.llm.intercepted import model_name
from teamrunner.llm.protocol import LLMRequest
from teamrunner.tools.rules import BUILT_IN

DEFAULT_MAX_STEPS = 50
# Without the folder's own path, so that all copies of a project share a provider's prompt cache.
_IN_A_WORKSPACE = 'You work in a project folder. Give paths relative to it: "." is its top.'


class AgentSession(BuiltinExecutor):
    """A definition at work on a model. Only `Agent.session_for_agent` makes one.

    Attributes:
        definition: What it was made from.
        workspace: The folder that its file and shell tools work in, if any.
    """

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
        secrets = await resources.hold(AgentSession, lambda: nullcontext(set[str]()))
        secrets |= self._clients.keys(self._first, self._later) - {""}
        keep_secret(secrets)
        outfit = await self._equipment.open(self.definition, self.workspace, secrets, resources)
        tools = tuple(schema.name for schema in outfit(self.workspace).schemas)
        request = self._request
        if self.workspace and not set(tools).isdisjoint(BUILT_IN):
            request = replace(request, system=f"{request.system}\n\n{_IN_A_WORKSPACE}".lstrip("\n"))

        async def execute(prompt: str) -> str:
            client, schema, workspace = self._first, None, self.workspace
            # A tool or a wrapper may ask a question of its own, to which none of this applies.
            if (call := CURRENT.get()) and call._ask.prompt in prompt:
                client = self._later if call.attempt > 1 else client
                schema = call.output_schema
                workspace = workspace and (call.workspace or workspace)
            elif call and call.workspace and workspace:
                from teamrunner.workspace.layout import stand_in

                # But from a task's worktree, nobody reaches the user's checkout.
                workspace = await anyio.to_thread.run_sync(stand_in, workspace, call.workspace)
            toolbox = outfit(workspace)
            basis = (getattr(client, "model", None), request.system, toolbox.schemas, prompt)
            steps = Steps(call if saves_steps and tools else None, toolbox.redact, basis)
            if call and call._host.streams and secrets:
                client = DiscreetClient(client, secrets)
            conversation = Conversation(client, request, toolbox, prompt, steps)
            return await conversation.answer(self._max_steps, schema)

        runs_commands = self.workspace and "bash" in tools
        may_run = await self._equipment.command_gate(self.definition) if runs_commands else None
        return Opened(execute, tools, (self._first, self._later), may_run)

    def __repr__(self) -> str:
        return f"<AgentSession {self.definition.name!r} on {model_name(self._first)}>"
