"""`Agent`, and the sessions that it makes, which are the built-in executors."""

import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import anyio.to_thread

from teamrunner.agents.clients import Clients
from teamrunner.agents.definition import AgentDefinition, for_a_small_model, is_built_in_reviewer
from teamrunner.agents.loop import READ_CUT, Conversation, context_tokens
from teamrunner.agents.model_call import Fallbacks, Models
from teamrunner.agents.options import (
    Model,
    TeamMemberOptions,
    Workspace,
    check_effort,
    checked_workspace,
    system_prompt,
)
from teamrunner.agents.talk import (
    ASK_USER,
    LEAVE_NOTE,
    REPORT_BLOCKED,
    WAY_OUT,
    Listener,
    board_for,
)
from teamrunner.agents.toolset import AgentTools, SessionTools
from teamrunner.calls.call import CURRENT, ActiveCall, tool_key
from teamrunner.calls.executor import BuiltinExecutor, Opened, Resources
from teamrunner.calls.interception import keep_secret
from teamrunner.core.content import Attachment
from teamrunner.core.errors import TeamConfigError, UnfinishedError
from teamrunner.core.events import WEB_SEARCH
from teamrunner.core.limits import check_count, check_temperature
from teamrunner.core.project import Briefing
from teamrunner.core.prompts import with_quotes_from
from teamrunner.core.roster import TeamRole
from teamrunner.core.stages import CallRequest, Purpose
from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.llm.client import check_can_search, target_of
from teamrunner.llm.credentials import APIKey
from teamrunner.llm.prices import Price
from teamrunner.llm.protocol import Effort, LLMClient, LLMRequest, RefusalError, model_name
from teamrunner.llm.providers import WireFormat
from teamrunner.llm.wire.base import why_unreadable
from teamrunner.tools.permissions import Approver, Permissions

DEFAULT_MAX_STEPS = 50
_CANDIDATE_TEMPERATURE = 0.8
# In one turn. A budget reserves for all of them.
MAX_SEARCHES = 3
# Without the folder's own path, so that all copies of a project share a provider's prompt cache.
IN_A_WORKSPACE = 'You work in a project folder. Give paths relative to it: "." is its top.'
RUN_IT = "Before you judge code, run it with bash, also on cases that the worker has not tried."
IN_SCRATCH = "Your folder holds the result as result.md, and any Python in it as result.py."


@dataclass(frozen=True, slots=True)
class AgentParts:
    """What all the sessions of one agent share. `request` has the settings of every model call."""

    clients: Clients
    tools: AgentTools
    request: LLMRequest
    ask_user: bool
    web: bool


class Agent:
    """A model, tools and the operator's permissions, which any number of sessions share.

    Its sessions share one client for each model, and so that client's limits. Connections close
    when the last run ends; `async with agent:` keeps them open between runs. Your own `LLMClient`
    is never opened or closed for you.

    Args:
        model: "provider/name", or an `LLMClient`.
        base_url: The endpoint for `model` and for other models of its provider.
        api_key: The key for that endpoint, if not the one in the provider's usual variable, or a
            function that gives a token which expires.
        wire_format: For that endpoint, as on `llm_client`. So are the next two.
        extra_headers: Sent with each request to it.
        extra_body: Merged into each request to it.
        fallback: Models that take a call, in this order, while a member's own is down or refuses
            all calls. That one is tried again after a minute.
        tools: Functions, `Tool`s, objects with `@tool` methods, and `MCPServer`s.
        permissions: The ceiling. A definition can only narrow it.
        approver: An async function that answers the calls which the permissions `ask` about.
        ask_user: Whether, in a run, each member's model gets a tool to ask a person a question.
            A `local/` one with no other tool gets it only if its definition's `tools` names it.
            It needs no permission, and `deny=["ask_user"]` takes it away.
        model_aliases: What names such as "sonnet" in agent files stand for.
        price: The price of `model`, in place of the listed one.
        max_output_tokens: The cap on each reply.
        temperature: Sent only if given, and left out for models that refuse it.
        effort: How hard the model is to think: `"low"`, `"medium"` or `"high"`. Likewise.
        web: Whether workers may use their provider's web search, and pay its fees.
        network: Whether commands in the sandbox may use the network.

    Raises:
        TeamConfigError: A setting cannot work.
    """

    def __init__(
        self,
        model: Model,
        *,
        base_url: str | None = None,
        api_key: APIKey | None = None,
        wire_format: WireFormat | None = None,
        extra_headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        fallback: Sequence[Model] | None = None,
        tools: Iterable[object] = (),
        permissions: Permissions | None = None,
        approver: Approver | None = None,
        ask_user: bool = False,
        model_aliases: Mapping[str, Model] | None = None,
        price: Price | None = None,
        max_output_tokens: int | None = None,
        temperature: float | None = None,
        effort: Effort | None = None,
        web: bool = False,
        network: bool = False,
    ) -> None:
        if max_output_tokens is not None:
            check_count("max_output_tokens", max_output_tokens)
        check_temperature(temperature)
        check_effort(effort)
        for name, value in {"ask_user": ask_user, "web": web, "network": network}.items():
            if not isinstance(value, bool):
                raise TeamConfigError(f"{name} must be True or False, not {value!r:.80}")
        endpoint = {
            "base_url": base_url,
            "api_key": api_key,
            "wire_format": wire_format,
            "extra_headers": extra_headers,
            "extra_body": extra_body,
        }
        self._parts = AgentParts(
            Clients(model, endpoint, price, model_aliases, fallback),
            AgentTools(tools, permissions, approver, network),
            LLMRequest(
                messages=(),
                max_output_tokens=max_output_tokens,
                temperature=temperature,
                effort=effort,
            ),
            ask_user,
            web,
        )

    def session_for_agent(
        self,
        workspace: Workspace,
        definition: AgentDefinition,
        options: TeamMemberOptions | None = None,
    ) -> "AgentSession":
        """Make an executor. With a workspace it has file and shell tools that work there.

        Raises `TeamConfigError` if the workspace is no folder or a model cannot be used.
        """
        if not isinstance(definition, AgentDefinition):
            raise TeamConfigError(
                "definition must be an AgentDefinition, such as registry.get(name), "
                f"not {type(definition).__name__}"
            )
        if not isinstance(options, TeamMemberOptions | None):
            raise TeamConfigError(
                f"options must be TeamMemberOptions, not {type(options).__name__}"
            )
        options = options or TeamMemberOptions()
        folder = checked_workspace(workspace if options.workspace is None else options.workspace)
        if folder:
            self._parts.tools.check_room_for_workspace_tools()
        return AgentSession(self._parts, definition, folder, options)

    async def __aenter__(self) -> Self:
        await self._parts.clients.hold()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._parts.clients.release()

    def __repr__(self) -> str:
        return f"<Agent {model_name(self._parts.clients.default)}>"


class AgentSession(BuiltinExecutor):
    """The built-in executor: a model with a definition's prompt and tools.

    Only `Agent.session_for_agent` makes one.

    Attributes:
        definition: What it was made from.
        workspace: The folder that its file and shell tools work in, if any.
    """

    def __init__(
        self,
        parts: AgentParts,
        definition: AgentDefinition,
        workspace: Path | None,
        options: TeamMemberOptions,
    ) -> None:
        self.definition = definition
        self.workspace = workspace
        self.asks_later = parts.ask_user or parts.tools.asks_later
        self._parts = parts
        self._max_steps = options.max_steps or definition.max_steps or DEFAULT_MAX_STEPS
        self._system = system_prompt(definition.prompt, options.prompt_slots)
        clients, model, later = parts.clients, options.model, options.escalate_to
        first = clients.for_definition(definition.model) if model is None else clients.get(model)
        first = clients.adjusted(first, options)
        self._models = (first, first if later is None else clients.get(later))
        self._effort = options.effort or parts.request.effort

    async def execute(self, prompt: str) -> str:
        """Answer one prompt, in a fresh conversation, so that calls may overlap.

        Outside a run and `async with agent:`, connections last for this call alone. Your own
        executor may pass on an edited prompt: the call's schema applies while that still quotes
        the required keys, and guidance is read while it holds the call's whole prompt.

        Raises:
            LLMError: The model gave no whole answer.
            UnfinishedError: In a worker's executor, it ran out of steps or kept repeating itself.
            TaskBlocked: A tool raised it.
            FatalError: A tool raised it, or no call of the model can succeed.
            TeamConfigError: An MCP server or a local model did not start.
        """
        # A run never calls this. A tool or a wrapper may, many times in one call of the run's.
        async with Resources() as resources:
            return await (await self.open(resources, saves_steps=False)).execute(prompt)

    async def open(self, resources: Resources, *, saves_steps: bool = True) -> Opened:
        parts, models, workspace = self._parts, self._models, self.workspace
        every = (*models, *parts.clients.fallbacks.clients)
        for client in every:
            await parts.clients.open(client, resources)
        # One set for the run, since a member's tool may come across another agent's key.
        resources.secrets |= (keys := parts.clients.keys(*every) - {""})
        keep_secret(resources.secrets)
        tools = await parts.tools.open(self.definition, workspace, resources, keys)
        toolbox = tools.toolbox(workspace)
        names = tuple(schema.name for schema in toolbox.schemas)
        small = _is_small(models[0])
        system = for_a_small_model(self._system) if small else self._system
        if workspace and not set(names).isdisjoint(BUILT_IN):
            system = f"{system}\n\n{IN_A_WORKSPACE}".lstrip("\n")
        request = replace(parts.request, system=system, effort=self._effort)
        if searches := parts.web and tools.may_search(self.definition.tools):
            for target in filter(None, map(target_of, every)):
                check_can_search(target, TeamConfigError)
            request = replace(request, max_searches=MAX_SEARCHES)
        # With a tool on offer a reply is held to no schema, which a small model's plan needs.
        is_bare = not names and any(map(_is_local, models))
        wants_to_ask = not is_bare or ASK_USER.name in (self.definition.tools or ())
        asks = parts.ask_user and wants_to_ask and tools.may_have(ASK_USER.name)
        # With no other tool, offering these two would turn a single call into a loop.
        loops = bool(names) and self._max_steps > 1
        notes, blocks = (loops and tools.may_have(t.name) for t in (LEAVE_NOTE, REPORT_BLOCKED))
        session = _OpenSession(
            models, request, tools, workspace, self._max_steps, saves_steps, asks, notes, blocks
        )
        session.fallbacks = parts.clients.fallbacks
        session.reviews = is_built_in_reviewer(self.definition) and self._max_steps > 1
        if session.reviews and not (workspace or is_bare):
            session.shell_alone = partial(parts.tools.shell_alone, tools)
        return Opened(
            session.execute,
            (*names, WEB_SEARCH) if searches else names,
            every,
            tools.command_test() if workspace and "bash" in names else None,
            context_tokens=context_tokens(*every),
            reads_cuts=self._max_steps > 1 and READ_CUT.name not in names,
            quotes=True,
            writes=toolbox.may_write(),
            hidden=tools.gate.hidden_files(),
            asks_for_copy=True,
            grants=tools.gate.grants_command,
            instructions=f"{system}\n{toolbox.schemas}",
            small=small,
            check_attachment=partial(_check_attachment, every),
        )

    def __repr__(self) -> str:
        return f"<AgentSession {self.definition.name!r} on {model_name(self._models[0])}>"


@dataclass(slots=True)
class _OpenSession:
    """A session in one run. For each call it picks the model and the folder, and runs the loop."""

    # For a first attempt, and for later ones.
    models: tuple[LLMClient, LLMClient]
    request: LLMRequest
    tools: SessionTools
    workspace: Path | None
    max_steps: int
    saves_steps: bool
    asks_user: bool
    leaves_notes: bool
    may_block: bool
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    # Each refusal, by model and task, so that the same request is not paid for twice.
    refusals: dict[object, str] = field(default_factory=dict)
    # Whether it is the built-in reviewer and, if that has no workspace, its tools for code.
    reviews: bool = False
    shell_alone: Callable[[], Awaitable[SessionTools | None]] | None = None

    async def execute(self, prompt: str) -> str:
        call, tools = CURRENT.get(), self.tools
        folder = await self._folder(call, prompt)
        if not self.reviews:
            return await self._answer(prompt, tools, folder)
        task = call.task if call and call.request.purpose is Purpose.REVIEW else None
        result = (task and task.result) or ""
        if self.shell_alone and _holds_code(result) and (shell := await self.shell_alone()):
            async with _scratch_folder(result) as scratch:
                return await self._answer(f"{prompt}\n\n{RUN_IT} {IN_SCRATCH}", shell, scratch)
        if not (call and call.is_thrown_away and call.request.prompt in prompt):
            tools = tools.for_reading()
        runs = task and folder and "bash" in tools.built_in
        return await self._answer(f"{prompt}\n\n{RUN_IT}" if runs else prompt, tools, folder)

    async def _answer(self, prompt: str, tools: SessionTools, folder: Path | None) -> str:
        call = CURRENT.get()
        # A tool may send a prompt of its own, to which nothing of the run's call applies.
        asked = call.request if call and tool_key() is None else None
        client = self.models[bool(asked and asked.attempt > 1)]
        subject = (id(client), _subject_of(prompt, asked))
        if subject in self.refusals:
            raise RefusalError(self.refusals[subject])
        # A wrapper's unrelated prompt gets none of the run's guidance either.
        served = call if asked and asked.prompt and asked.prompt in prompt else None
        talk, board = [ASK_USER] if self.asks_user and call and call.messenger else [], ""
        way_out, leaves_notes = "", False
        if served and served.request.purpose is Purpose.WORK and served.role is TeamRole.WORKER:
            # A candidate's note would reach the next one, and others though it is not chosen.
            leaves_notes = self.leaves_notes and not served.candidate
            # A small model with no tools would do the tasks that it hears of.
            board = board_for(served) if leaves_notes or not _is_small(client) else ""
            if self.may_block:
                talk, way_out = [*talk, REPORT_BLOCKED], f"\n\n{WAY_OUT}"
        schema = _schema_for(prompt, asked)
        # With no folder, there is little but the result to quote.
        if schema and served and served.task and _is_local(client) and not folder:
            schema = with_quotes_from(schema, served.task.result or "")
        request = self.request
        if asked and _is_redrawn(asked) and _has_low_temperature(request, client):
            # Candidates would otherwise be one sample, and their agreement would prove nothing.
            request = replace(request, temperature=_CANDIDATE_TEMPERATURE)
        briefing = None
        if served and served.project:
            briefing = Briefing(served.project, tools.gate.readable, context_tokens(client))
            tree = briefing.tree() if self.workspace and tools.built_in else ""
            parts = [request.system, briefing.instructions(), tree]
            request = replace(request, system="\n\n".join(filter(None, parts)))
        conversation = Conversation(
            Models(client, self.fallbacks, self.tools.secrets),
            request,
            tools.toolbox(folder, call),
            prompt + way_out,
            talk=[*talk, LEAVE_NOTE] if board and leaves_notes else talk,
            board=board,
            attachments=served.attachments if served else (),
            briefing=briefing,
            listener=Listener(served),
            schema=schema,
            cuts={name: cut for name, cut in asked.cuts.items() if name in prompt} if asked else {},
            durable=call if self.saves_steps else None,
        )
        try:
            answer = await conversation.answer(self.max_steps)
        except RefusalError as error:
            # Later on, it may have been a tool's result that was refused.
            if not conversation.begun:
                self.refusals[subject] = str(error)
            raise
        if asked and asked.purpose is Purpose.WORK and conversation.stopped:
            raise UnfinishedError(conversation.stopped, answer)
        return answer

    async def _folder(self, call: ActiveCall | None, prompt: str) -> Path | None:
        if not (self.workspace and call and call.workspace):
            return self.workspace
        if call.request.prompt in prompt:
            return call.workspace
        from teamrunner.workspace.layout import stand_in

        # Another question keeps to the session's folder, but from a task's copy nobody reaches
        # the user's checkout.
        return await anyio.to_thread.run_sync(stand_in, self.workspace, call.workspace)


def _holds_code(result: str) -> bool:
    return "```" in result or result.startswith("def ") or "\ndef " in result


@asynccontextmanager
async def _scratch_folder(result: str) -> AsyncIterator[Path]:
    """Put a result in a folder for the reviewer, which might fix code that it had to retype."""
    from teamrunner.checks.sources import blocks_in

    def fill() -> tempfile.TemporaryDirectory[str]:
        made = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        code = "\n\n".join(blocks_in(result)) if "```" in result else result
        for name, text in ("result.md", result), ("result.py", code):
            Path(made.name, name).write_text(text + "\n", encoding="utf-8")
        return made

    folder = await anyio.to_thread.run_sync(fill)
    try:
        yield Path(folder.name)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(folder.cleanup)


def _is_redrawn(asked: CallRequest) -> bool:
    """Say whether a call asks again for what an earlier one gave, to get another sample."""
    if asked.purpose is Purpose.BLIND_TESTS:
        return asked.repeat > 0 or asked.attempt > 1
    is_candidate = asked.purpose is Purpose.WORK and asked.candidate > 0
    return is_candidate and (asked.candidate > 1 or asked.attempt > 1)


def _has_low_temperature(request: LLMRequest, client: LLMClient) -> bool:
    if request.temperature is None:
        return _is_local(client)
    return request.temperature < _CANDIDATE_TEMPERATURE


def _is_local(client: LLMClient) -> bool:
    return model_name(client).startswith("local/")


def _is_small(client: LLMClient) -> bool:
    """Take a model that runs on the user's own machine for a small one."""
    return target.free if (target := target_of(client)) else _is_local(client)


def _check_attachment(clients: Iterable[LLMClient], attachment: Attachment) -> None:
    for target in filter(None, map(target_of, clients)):
        if why := why_unreadable(target, attachment):
            raise TeamConfigError(f"cannot send {attachment} to {target.model}: {why}")


def _subject_of(prompt: str, asked: CallRequest | None) -> object:
    """Name what is asked. A retry's prompt will not do, as it also tells of the last failure."""
    if asked is None or asked.task is None:
        return prompt
    return asked.task.id if asked.purpose is Purpose.WORK else (asked.task.id, asked.attempt)


def _schema_for(prompt: str, asked: CallRequest | None) -> dict[str, Any] | None:
    """Return the call's schema if the prompt, which an executor may have edited, asks for it."""
    if asked is None or (schema := asked.output_schema) is None:
        return None
    keys, text = schema.get("required") or schema.get("properties"), prompt.casefold()
    named = keys and all(f'"{key}"'.casefold() in text for key in keys)
    return schema if named or asked.prompt in prompt else None


# For the packages that build teams from an agent


def parts_of(owner: Agent | AgentSession) -> AgentParts:
    return owner._parts  # noqa: SLF001


def with_tools(agent: Agent, tools: Iterable[object], workspace: Path | None) -> Agent:
    """Return an agent with the same clients and permissions, and these tools as well."""
    parts, extended = parts_of(agent), copy(agent)
    extended._parts = parts = replace(parts, tools=parts.tools.extended(tools))  # noqa: SLF001
    if workspace:
        parts.tools.check_room_for_workspace_tools()
    return extended


async def offered_tools(agent: Agent, workspace: Path | None) -> dict[str, str]:
    """Return the description of each tool that a session could have, by name."""
    async with Resources() as resources:
        tools = await parts_of(agent).tools.open(AgentDefinition("all"), workspace, resources)
        offered = {tool.name: tool.description for tool in tools.toolbox(workspace).schemas}
        searches = parts_of(agent).web and tools.may_search(None)
        return offered | ({WEB_SEARCH: "Search the web."} if searches else {})
