"""`TeamSpec`, the one description of a team, from which `build_runner` makes a runner.

Flags, team files, `AutoTeamBuilder`, `Team` and `TeamRunner.create` each produce one.
Agents are imported only when a member needs one, so that the bare engine loads no HTTP client.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import MAX_DESCRIPTION_CHARS, check_count
from teamrunner.core.roster import TeamConfig, TeamMember, TeamRole
from teamrunner.core.team import AgentTeam, set_concurrency
from teamrunner.core.text import cut

if TYPE_CHECKING:
    from collections.abc import Container, Mapping, Sequence
    from pathlib import Path

    from teamrunner.agents.agent import Agent, AgentSession
    from teamrunner.agents.definition import AgentDefinition
    from teamrunner.agents.options import TeamMemberOptions, Workspace
    from teamrunner.agents.registry import AgentRegistry

# How the default team's config differs from `TeamConfig()`.
DEFAULT_CONFIG: dict[str, Any] = {"schedule": "pipelined", "max_replans": 1}
_MAX_SLUG_CHARS = 48


@dataclass(frozen=True, slots=True, kw_only=True)
class MemberSpec:
    """One member: a ready `executor`, or else a session of the team's agent.

    Attributes:
        definition: What the session is made from, with its `options`.
        description: What the lead is told of it. By default the definition's.
        needs: The workers whose results it needs. The lead is told that too.
        concurrency: By default the team's `role_concurrency`, or else 1 or, for a reviewer, the
            workers' total.
        timeout: Seconds for one call. By default the config's.
        source: Where a person described it, to put before an error.
    """

    id: str
    role: TeamRole
    executor: object = None
    definition: AgentDefinition | None = None
    options: TeamMemberOptions | None = None
    description: str | None = None
    needs: Sequence[str] = ()
    concurrency: int | None = None
    timeout: float | None = None
    source: str | None = None

    @property
    def introduction(self) -> str:
        """The description, after what it needs, which a long description must not push out."""
        text = self.description
        if text is None:
            text = self.definition.description if self.definition else ""
        if self.needs:
            text = f"Needs the results of {', '.join(self.needs)}. {text}".rstrip()
        return cut(text, MAX_DESCRIPTION_CHARS // 2)


@dataclass(frozen=True, slots=True, kw_only=True)
class TeamSpec:
    """A whole team.

    Attributes:
        agent: The model, tools and permissions of the members that have no executor.
        workspace: The folder that those members share.
        role_concurrency: The most calls that the members of one role have in flight together.
        options: `TeamRunner`'s keywords: the checks, isolation, store and budget.
        hidden_files: Real paths that file tools are denied, as they are the store's own files.
    """

    name: str
    members: Sequence[MemberSpec]
    config: TeamConfig | None = None
    agent: Agent | None = None
    workspace: Path | None = None
    role_concurrency: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    hidden_files: Sequence[Path] = ()

    @property
    def workers(self) -> list[MemberSpec]:
        return [member for member in self.members if member.role is TeamRole.WORKER]

    def folder_of(self, member: MemberSpec) -> Path | None:
        """Return the folder that a member's session works in."""
        from teamrunner.agents.options import checked_workspace

        own = member.options.workspace if member.options else None
        return self.workspace if own is None else checked_workspace(own)

    def concurrency_of(self, member: MemberSpec) -> int:
        if given := member.concurrency or self.role_concurrency:
            return given
        if member.role is TeamRole.REVIEWER:
            return max(sum(map(self.concurrency_of, self.workers)), 1)
        return 1

    def executor_of(self, member: MemberSpec) -> Any:
        """Return a member's own executor, or a new session for it."""
        if member.executor is not None:
            return member.executor
        assert self.agent
        assert member.definition
        store = self.options.get("store")
        hidden = [*self.hidden_files, *(store.local_files() if store else ())]
        definition = without_journal(member.definition, hidden, self.folder_of(member))
        return self.agent.session_for_agent(self.workspace, definition, member.options)


def default_team(
    agent: Agent | None,
    workspace: Workspace,
    workers: int,
    config: TeamConfig | None,
    options: Mapping[str, Any],
) -> TeamSpec:
    """Describe the default team. With no agent, the caller must give each member an executor."""
    from teamrunner.agents.options import checked_workspace

    check_count("workers", workers)
    # Without the folder, no member would have a tool to change its copy with.
    if workspace is None:
        workspace = getattr(options.get("isolation"), "repo", None)
    return TeamSpec(
        name="teamrunner",
        members=[built_in(role) for role in (TeamRole.LEAD, TeamRole.REVIEWER, TeamRole.WORKER)],
        config=TeamConfig(**DEFAULT_CONFIG) if config is None else config,
        agent=agent,
        workspace=checked_workspace(workspace),
        role_concurrency=workers,
        options=options,
    )


def built_in(role: TeamRole, taken: Container[str] = ()) -> MemberSpec:
    """Describe the built-in lead, worker or reviewer, under an id that is free."""
    from teamrunner.agents.registry import AgentRegistry

    definition = AgentRegistry().get(role.value)
    return MemberSpec(id=free_id(role.value, taken), role=role, definition=definition)


def slug(name: str) -> str:
    """Keep the letters, digits and underscores, in lower case, with hyphens for the rest."""
    return re.sub(r"\W+", "-", name.lower()).strip("-")[:_MAX_SLUG_CHARS].strip("-")


def free_id(stem: str, taken: Container[str]) -> str:
    """Return the first of `stem`, `stem-2`, `stem-3`, ... that is not taken."""
    ids = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(id_ for id_ in ids if id_ not in taken)


class MemberFactory:
    """Adds sessions of one agent to a team, one at a time, for `add_worker` and its like."""

    def __init__(
        self, team: AgentTeam, agent: Agent, workspace: Workspace, registry: AgentRegistry | None
    ) -> None:
        from teamrunner.agents.agent import Agent
        from teamrunner.agents.options import checked_workspace
        from teamrunner.agents.registry import AgentRegistry

        if not isinstance(agent, Agent):
            raise TeamConfigError(
                f'agent must be an Agent, such as Agent("local/small"), not {type(agent).__name__}'
            )
        if not isinstance(registry, AgentRegistry | None):
            raise TeamConfigError(
                f"registry must be an AgentRegistry, not {type(registry).__name__}; "
                "make one, and call its load(path)"
            )
        self.workspace = checked_workspace(workspace)
        self._team = team
        self._agent = agent
        self._registry = AgentRegistry() if registry is None else registry
        self._unsized_reviewers: list[TeamMember] = []

    def session(self, agent_name: str, options: TeamMemberOptions | None = None) -> AgentSession:
        definition = self._registry.get(agent_name)
        return self._agent.session_for_agent(self.workspace, definition, options)

    def add(
        self, role: TeamRole, agent_name: str, options: TeamMemberOptions | None
    ) -> tuple[str, AgentSession]:
        """Add a member. Whatever can fail comes first, so that a failure changes nothing."""
        session = self.session(agent_name, options)
        concurrency = options.concurrency if options else None
        ids = (f"{role}-{n}" if role is TeamRole.WORKER or n > 1 else role.value for n in count(1))
        member = self._team.add_member(
            next(id_ for id_ in ids if id_ not in self._team.members),
            role,
            concurrency=concurrency or 1,
            description=session.definition.description,
        )
        if role is TeamRole.REVIEWER and concurrency is None:
            self._unsized_reviewers.append(member)
        self.size_reviewers()
        return member.id, session

    def size_reviewers(self) -> None:
        """Let reviewers keep up with the workers, whichever were added first."""
        total = sum(worker.concurrency for worker in self._team.members_by_role(TeamRole.WORKER))
        members = self._team.members
        # A member that has since taken the id of one that was removed keeps its own concurrency.
        ids = [each.id for each in self._unsized_reviewers if members.get(each.id) is each]
        for member_id in ids:
            set_concurrency(self._team, member_id, max(total, 1))
        self._unsized_reviewers = [members[member_id] for member_id in ids]


def without_journal(
    definition: AgentDefinition, files: Sequence[Path], folder: Path | None
) -> AgentDefinition:
    """Keep the file tools off those of a journal's files that are in the folder.

    They hold other runs' work, and a tool that closed one of them would drop its locks.
    """
    from teamrunner.tools.permissions import Permissions

    inside = [file.relative_to(folder) for file in files if folder and file.is_relative_to(folder)]
    if not inside:
        return definition
    # Rules have no escapes, and a wider one errs on the safe side.
    patterns = dict.fromkeys(re.sub(r"[{}()\\]", "*", path.as_posix()) for path in inside)
    rules = [f"{tool}(/{pattern})" for pattern in patterns for tool in ("read", "write")]
    own = definition.permissions or Permissions()
    return replace(definition, permissions=replace(own, deny=(*own.deny, *rules)))
