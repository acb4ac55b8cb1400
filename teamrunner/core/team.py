"""A named roster, with its rules and its board."""

from collections.abc import Mapping
from dataclasses import replace
from types import EllipsisType, MappingProxyType

from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.events import ENGINE
from teamrunner.core.limits import (
    MAX_DESCRIPTION_CHARS,
    MAX_ID_CHARS,
    check_count,
    check_seconds,
    checked_id,
    checked_text,
)
from teamrunner.core.roster import TeamConfig, TeamMember, TeamRole
from teamrunner.core.task_board import TeamTaskBoard
from teamrunner.core.text import quote


class AgentTeam:
    """Who is on a team. A run keeps the roster that it started with.

    Raises `TeamConfigError` for an empty name, or a `config` that is no `TeamConfig`.
    """

    def __init__(self, name: str, config: TeamConfig | None = None) -> None:
        if not isinstance(config, TeamConfig | None):
            raise TeamConfigError(f"config must be a TeamConfig, not {type(config).__name__}")
        self._name = checked_text("the team's name", name, MAX_ID_CHARS)
        self._config = config or TeamConfig()
        self._members: dict[str, TeamMember] = {}
        self._task_board = TeamTaskBoard()
        # The most calls that the members of one role have in flight together.
        self._role_concurrency: int | None = None

    @property
    def name(self) -> str:
        """The name that events, logs and stored runs carry."""
        return self._name

    @property
    def config(self) -> TeamConfig:
        """The rules of its runs."""
        return self._config

    @property
    def members(self) -> Mapping[str, TeamMember]:
        """The members by id, in the order they were added."""
        return MappingProxyType(self._members)

    @property
    def task_board(self) -> TeamTaskBoard:
        """The board of the team's first run."""
        return self._task_board

    def add_member(
        self,
        id: str,
        role: TeamRole | str,
        *,
        concurrency: int = 1,
        description: str = "",
        timeout: float | EllipsisType | None = ...,
    ) -> TeamMember:
        """Add a member and return it, or raise `TeamConfigError` for an id in use or a second lead.

        The lead reads a worker's `description` to assign tasks. `timeout` is seconds for one
        call, or `None` for no limit; left out, it is the team's `call_timeout`.
        """
        id, role = checked_id("a member's id", id), _role(role)
        if id == ENGINE:
            raise TeamConfigError(f"{quote(id)} stands for the run's checks; choose another id")
        if id in self._members:
            raise TeamConfigError(f"the team already has a member {quote(id)}; choose another id")
        if role is TeamRole.LEAD and (leads := self.members_by_role(role)):
            raise TeamConfigError(f"a team has one lead, and {quote(leads[0].id)} is it")
        if timeout is ...:
            timeout = self._config.call_timeout
        check_count("concurrency", concurrency)
        check_seconds("timeout", timeout)
        if description != "":
            description = checked_text("a member's description", description, MAX_DESCRIPTION_CHARS)
        self._members[id] = TeamMember(id, role, concurrency, description, timeout)
        return self._members[id]

    def remove_member(self, id: str) -> TeamMember:
        """Take a member off the team and return it, or raise `TeamConfigError` if it is unknown."""
        return self._members.pop(self._member(id).id)

    def members_by_role(self, role: TeamRole | str) -> list[TeamMember]:
        """Return the members in that role, or raise `TeamConfigError` for an unknown role."""
        wanted = _role(role)
        return [member for member in self._members.values() if member.role is wanted]

    def __repr__(self) -> str:
        return f"<AgentTeam {self._name!r}: {', '.join(self._members) or 'no members'}>"

    def _member(self, id: str) -> TeamMember:
        if id not in self._members:
            raise TeamConfigError(unknown("member", str(id), self._members))
        return self._members[id]

    def _resize(self, id: str, concurrency: int) -> None:
        self._members[id] = replace(self._members[id], concurrency=concurrency)


def _role(role: TeamRole | str) -> TeamRole:
    if role not in list(TeamRole):
        raise TeamConfigError(unknown("role", str(role), TeamRole))
    return TeamRole(role)
