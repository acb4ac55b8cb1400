"""A team as its users see it: the members, and the board of tasks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from types import EllipsisType, MappingProxyType
from typing import Any

from teamrunner.core.errors import BoardError, PlanError, TeamConfigError, unknown
from teamrunner.core.events import ENGINE
from teamrunner.core.limits import (
    MAX_DESCRIPTION_CHARS,
    MAX_ID_CHARS,
    MAX_REPLY_CHARS,
    check_count,
    check_seconds,
    checked_id,
    checked_text,
)
from teamrunner.core.plans import PlanRules, read_tasks
from teamrunner.core.roster import TeamConfig, TeamMember, TeamRole
from teamrunner.core.state import Board
from teamrunner.core.tasks import TaskStatus, TeamTask, Verdict
from teamrunner.core.text import clean, quote


class BoardHandle:
    """What a run needs of a `TeamTaskBoard`: to put its own board behind it while it lasts."""

    def __init__(self) -> None:
        self.board = Board()
        # While a run owns the board, this posts a task to that run.
        self.owner: Callable[[dict[str, Any]], str] | None = None
        self.used = False
        # How many tasks were posted after its run, until the team's next run warns of them.
        self.late = 0

    def lend(self, board: Board, post: Callable[[dict[str, Any]], str] | None) -> None:
        self.board, self.owner, self.used = board, post, True

    def take_back(self, *, used: bool) -> None:
        self.owner, self.used = None, used
        self.board.disown()
        if not used:
            tasks, self.board = self.board.tasks.values(), Board()
            self.board.adopt(tasks)


class TeamTaskBoard:
    """Tasks in the order they were posted. A move that is not allowed raises `BoardError`.

    While a run owns the board, others may read it and `post` to it, and the run makes the moves.
    """

    def __init__(self) -> None:
        self._handle = BoardHandle()

    def post(
        self,
        description: str,
        *,
        id: str | None = None,
        depends_on: Iterable[str] = (),
        assignee: str | None = None,
        acceptance: str | None = None,
        check: str | None = None,
        combines: bool = False,
        changes_tests: bool = False,
    ) -> str:
        """Add a task that depends only on tasks already here, and return its id.

        The keywords are the fields of a task in a plan. No run takes a task that is posted after
        the board's own run has ended.
        """
        if isinstance(depends_on, Iterable) and not isinstance(depends_on, str):
            depends_on = list(depends_on)
        entry = {
            "description": description,
            "id": id,
            "depends_on": depends_on,
            "assignee": assignee,
            "acceptance": acceptance,
            "check": check,
            "combines": combines,
            "changes_tests": changes_tests,
        }
        try:
            # Read once, as the run may end while another thread posts.
            if owner := self._handle.owner:
                return owner(entry)
            (task,) = read_tasks([entry], PlanRules(self._board.tasks))
        except PlanError as error:
            raise BoardError(f"cannot post the task: {error}") from None
        self._board.add([task])
        self._handle.late += self._handle.used
        return task.id

    def claim(self, member_id: str) -> TeamTask | None:
        """Start the next task that is ready for the member, or return `None` if there is none."""
        board = self._unowned()
        task_id = board.ready.first_for(checked_id("member_id", member_id, BoardError))
        if task_id is None:
            return None
        board.claim(board.tasks[task_id], member_id)
        return board.tasks[task_id]

    def complete(self, id: str, result: str) -> None:
        """Put a task in progress into review, with its result."""
        result = checked_text("the result", result, MAX_REPLY_CHARS, BoardError)
        self._unowned().complete(self.get(id), result)

    def approve(self, id: str) -> None:
        """Mark a task in review as done, which frees the tasks that wait for it."""
        board, task = self._unowned(), self.get(id)
        board.note_verdict(task, Verdict(True), None)
        board.approve(task)
        task.assurance = "reviewed"

    def reject(self, id: str, feedback: str) -> None:
        """Send a task in review back, to be claimed again."""
        if not isinstance(feedback, str):
            raise BoardError(f"the feedback must be text, not {type(feedback).__name__}")
        board, task = self._unowned(), self.get(id)
        board.note_verdict(task, Verdict(False, clean(feedback)), None)
        board.reject(task)

    def get(self, id: str) -> TeamTask:
        """Return the task, or raise `BoardError` if there is none of that id."""
        if (task := self._board.tasks.get(id)) is None:
            raise BoardError(unknown("task", str(id), self._board.tasks))
        return task

    def by_status(self, status: TaskStatus | str) -> list[TeamTask]:
        """Return the tasks in that status, or raise `BoardError` if there is no such status."""
        if status not in list(TaskStatus):
            raise BoardError(unknown("status", str(status), TaskStatus))
        return [task for task in self if task.status == status]

    def by_assignee(self, member_id: str) -> list[TeamTask]:
        """Return the tasks that the member has, had last, or is named for."""
        return [task for task in self if task.assigned_to == member_id]

    def stats(self) -> dict[TaskStatus, int]:
        """Return the number of tasks in each status."""
        return dict(self._board.counts)

    def __len__(self) -> int:
        return len(self._board.tasks)

    def __iter__(self) -> Iterator[TeamTask]:
        # A copy, so that a reader may await or post between tasks.
        return iter(list(self._board.tasks.values()))

    def __contains__(self, id: object) -> bool:
        return id in self._board.tasks

    def __repr__(self) -> str:
        counts = ", ".join(f"{n} {status}" for status, n in self._board.counts.items() if n)
        return f"<TeamTaskBoard: {counts or 'empty'}>"

    @property
    def _board(self) -> Board:
        return self._handle.board

    def _unowned(self) -> Board:
        if self._handle.owner:
            raise BoardError("a run owns this board; until it ends, only read it and post to it")
        return self._board


def handle_of(task_board: TeamTaskBoard) -> BoardHandle:
    return task_board._handle  # noqa: SLF001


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
        id, role = checked_id("a member's id", id), checked_role(role)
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
        return self._members.pop(member_of(self, id).id)

    def members_by_role(self, role: TeamRole | str) -> list[TeamMember]:
        """Return the members in that role, or raise `TeamConfigError` for an unknown role."""
        wanted = checked_role(role)
        return [member for member in self._members.values() if member.role is wanted]

    def __repr__(self) -> str:
        return f"<AgentTeam {self._name!r}: {', '.join(self._members) or 'no members'}>"


def member_of(team: AgentTeam, id: str) -> TeamMember:
    if id not in team.members:
        raise TeamConfigError(unknown("member", str(id), team.members))
    return team.members[id]


def set_concurrency(team: AgentTeam, id: str, concurrency: int) -> None:
    """Change a member in place, so that it keeps its position on the team."""
    team._members[id] = replace(team.members[id], concurrency=concurrency)  # noqa: SLF001


def checked_role(role: TeamRole | str) -> TeamRole:
    if role not in list(TeamRole):
        raise TeamConfigError(unknown("role", str(role), TeamRole))
    return TeamRole(role)
