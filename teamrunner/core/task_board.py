"""The board as its users see it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from teamrunner.core.board import Board
from teamrunner.core.errors import BoardError, PlanError, unknown
from teamrunner.core.limits import MAX_REPLY_CHARS, checked_id, checked_text
from teamrunner.core.plans import PlanRules, read_tasks
from teamrunner.core.tasks import TaskStatus, TeamTask, Verdict
from teamrunner.core.text import clean


class TeamTaskBoard:
    """Tasks in the order they were posted. A move that is not allowed raises `BoardError`.

    While a run owns the board, others may read it and `post` to it, and the run makes the moves.
    """

    def __init__(self) -> None:
        self._board = Board()
        self._owner: Callable[[dict[str, Any]], str] | None = None
        self._spent = False
        # How many tasks were posted after its run, until the team's next run warns of them.
        self._late = 0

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
            if owner := self._owner:
                return owner(entry)
            (task,) = read_tasks([entry], PlanRules(self._board.tasks))
        except PlanError as error:
            raise BoardError(f"cannot post the task: {error}") from None
        self._board.add([task])
        self._late += self._spent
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

    def _unowned(self) -> Board:
        if self._owner:
            raise BoardError("a run owns this board; until it ends, only read it and post to it")
        return self._board

    def _lend(self, board: Board, post: Callable[[dict[str, Any]], str] | None) -> None:
        self._board, self._owner, self._spent = board, post, True

    def _take_back(self, *, used: bool) -> None:
        self._owner, self._spent = None, used
        self._board.disown()
        if not used:
            tasks, self._board = self._board.tasks.values(), Board()
            self._board.adopt(tasks)
