"""The maker of sessions."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from teamrunner.agents.clients import Clients
from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.equipment import Equipment
from teamrunner.agents.options import Model, TeamMemberOptions, Workspace, checked_workspace
from teamrunner.agents.session import AgentSession
from teamrunner.calls.executor import Resources
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import check_count, check_temperature
from teamrunner.llm.intercepted import model_name
from teamrunner.llm.prices import Price
from teamrunner.llm.protocol import LLMRequest
from teamrunner.tools.gate import Approver
from teamrunner.tools.permissions import Permissions


class Agent:
    """A model, tools and the operator's permissions, which any number of sessions share.

    Connections close when the last run ends; `async with agent:` keeps them open between runs.

    Args:
        model: "provider/name", or an `LLMClient`.
        base_url: The endpoint for `model` and for other models of its provider.
        api_key: The key for that endpoint, if not the one in the provider's usual variable.
        tools: Functions, `Tool`s, objects with `@tool` methods, and `MCPServer`s.
        permissions: The ceiling. A definition can only narrow it.
        approver: An async function that answers the calls which the permissions `ask` about.
        model_aliases: What names such as "sonnet" in agent files stand for.
        price: The price of `model`, in place of the listed one.
        max_output_tokens: The cap on each reply.
        temperature: Sent only if given, and left out for models that refuse it.

    Raises:
        TeamConfigError: A setting cannot work.
    """

    def __init__(
        self,
        model: Model,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        tools: Iterable[object] = (),
        permissions: Permissions | None = None,
        approver: Approver | None = None,
        model_aliases: Mapping[str, Model] | None = None,
        price: Price | None = None,
        max_output_tokens: int | None = None,
        temperature: float | None = None,
    ) -> None:
        if max_output_tokens is not None:
            check_count("max_output_tokens", max_output_tokens)
        check_temperature(temperature)
        self._clients = Clients(model, base_url, api_key, price, model_aliases)
        self._equipment = Equipment(tools, permissions, approver)
        self._request = LLMRequest(
            messages=(), max_output_tokens=max_output_tokens, temperature=temperature
        )

    def session_for_agent(
        self,
        workspace: Workspace,
        definition: AgentDefinition,
        options: TeamMemberOptions | None = None,
    ) -> AgentSession:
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
            self._equipment.check_room_for_workspace_tools()
        return AgentSession(
            definition, folder, options, self._clients, self._equipment, self._request
        )

    async def __aenter__(self) -> Self:
        await self._clients.hold()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._clients.release()

    def __repr__(self) -> str:
        return f"<Agent {model_name(self._clients.default)}>"


@dataclass(frozen=True, slots=True)
class AgentParts:
    """What all the sessions of one agent share."""

    clients: Clients
    tools: Equipment
    request: LLMRequest


def parts_of(owner: Agent | AgentSession) -> AgentParts:
    return AgentParts(owner._clients, owner._equipment, owner._request)


def with_tools(agent: Agent, tools: Iterable[object], workspace: Path | None) -> Agent:
    """Return an agent with the same clients and permissions, and these tools as well."""
    own, extended = agent._equipment, copy(agent)
    extended._equipment = Equipment(
        [*own.pool.tools, *own.pool.servers, *tools], own._permissions, own._approver
    )
    if workspace:
        extended._equipment.check_room_for_workspace_tools()
    return extended


async def offered_tools(agent: Agent, workspace: Path | None) -> dict[str, str]:
    """Return the description of each tool that a session could have, by name."""
    async with Resources() as resources:
        outfit = await agent._equipment.open(AgentDefinition("all"), workspace, (), resources)
        return {tool.name: tool.description for tool in outfit(workspace).schemas}
