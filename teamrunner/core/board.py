"""The tasks of a run, and the one place where their status changes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from teamrunner.core.errors import BoardError
from teamrunner.core.queue import Takers, TaskQueue
from teamrunner.core.tasks import (
    MOVES,
    Attempt,
    PlannedTask,
    TaskStatus,
    TeamTask,
    Verdict,
    attempt_id,
)
from teamrunner.core.text import quote


def named_worker(task: TeamTask) -> Takers:
    return None if task.assignee is None else (task.assignee,)


class Board:
    """Tasks in plan order. `ready` holds those that a worker can start, for their `takers`."""

    def __init__(self, takers: Callable[[TeamTask], Takers] = named_worker) -> None:
        self.tasks: dict[str, TeamTask] = {}
        self.positions: dict[str, int] = {}
        self.counts = dict.fromkeys(TaskStatus, 0)
        self.ready = TaskQueue()
        self.replaced = 0
        # The tasks whose attempt is being done again, and attempts that were cut short.
        self.redos: dict[str, None] = {}
        self.interrupted: dict[str, Attempt] = {}
        # The lead's tasks to write the output, and the one of them that covers all other tasks.
        self.outputs: dict[str, TeamTask] = {}
        self.output: TeamTask | None = None
        self._takers = takers
        self._unmet: dict[str, int] = {}
        self._dependents: defaultdict[str, list[TeamTask]] = defaultdict(list)

    @property
    def all_done(self) -> bool:
        """Whether every task but the lead's is done or replaced."""
        unwritten = sum(task.status is not TaskStatus.DONE for task in self.outputs.values())
        return self.counts[TaskStatus.DONE] + self.replaced + unwritten == len(self.tasks)

    @property
    def work(self) -> Mapping[str, TeamTask]:
        """The tasks for workers."""
        if not self.outputs:
            return self.tasks
        return {id_: task for id_, task in self.tasks.items() if id_ not in self.outputs}

    def parts(self) -> list[TeamTask]:
        """Return the workers' done tasks, less those that another of them has combined."""
        done = [task for task in self.work.values() if task.status is TaskStatus.DONE]
        combined = {id_ for task in done if task.combines for id_ in task.depends_on}
        return [task for task in done if task.id not in combined]

    def add_output(self, planned: PlannedTask) -> None:
        self.add([planned])
        self.output = self.outputs[planned.id] = self.tasks[planned.id]

    def add(self, planned: Sequence[PlannedTask]) -> None:
        self.output = None
        self.adopt(
            TeamTask(
                task.id,
                task.description,
                depends_on=list(task.depends_on),
                assignee=task.assignee,
                acceptance=task.acceptance,
                check=task.check,
                combines=task.combines,
                changes_tests=task.changes_tests,
                assigned_to=task.assignee,
            )
            for task in planned
        )
        heirs: defaultdict[str, list[str]] = defaultdict(list)
        for task in planned:
            for old_id in task.replaces:
                heirs[old_id].append(task.id)
        for old_id, ids in heirs.items():
            self._replace(self.tasks[old_id], ids)

    def adopt(self, tasks: Iterable[TeamTask]) -> None:
        """Take tasks in any status. They may depend on each other in any order."""
        added = list(tasks)
        for task in added:
            self.positions[task.id] = len(self.tasks)
            self.tasks[task.id] = task
            self.counts[task.status] += 1
        for task in added:
            for needed in task.depends_on:
                if self.tasks[needed].status is not TaskStatus.DONE:
                    self._unmet[task.id] = self._unmet.get(task.id, 0) + 1
                    self._dependents[needed].append(task)
            if task.id not in self._unmet and task.status in MOVES["claim"][0]:
                self._offer(task)

    def disown(self) -> None:
        """Let go of the run that chose the takers, so that no cycle keeps its work alive."""
        self._takers = named_worker

    def waiting_redos(self) -> list[str]:
        return [id_ for id_ in self.redos if self.tasks[id_].status is TaskStatus.TODO]

    def claim(self, task: TeamTask, member_id: str) -> None:
        self._move(task, "claim")
        self.ready.discard(task.id)
        task.assigned_to = member_id
        if task.id not in self.redos:
            task.attempts += 1
            interrupted = self.interrupted.pop(task.id, None)
            id_ = attempt_id(task.id, task.attempts)
            task.history.append(interrupted or Attempt(task.attempts, member_id, id=id_))
        task.history[-1].member_id = member_id

    def complete(self, task: TeamTask, result: str) -> None:
        self._move(task, "complete")
        if task.id in self.redos:
            # A redo is asked only to mend the merge, so its reply is not the task's result.
            task.history[-1].redo_reply = result
        else:
            task.result = task.history[-1].result = result
        task.error = None

    def fail(self, task: TeamTask, error: str) -> None:
        self._move(task, "fail")
        task.error = task.history[-1].error = error
        self.redos.pop(task.id, None)
        self._offer(task)

    def release(self, task: TeamTask) -> None:
        """Undo the claim, so that it uses no attempt."""
        self._move(task, "release")
        if task.id in self.redos:
            return
        self.interrupted[task.id] = task.history.pop()
        task.attempts -= 1
        task.assigned_to = task.history[-1].member_id if task.history else task.assignee
        self._offer(task)

    def note_verdict(self, task: TeamTask, verdict: Verdict, reviewer_id: str | None) -> None:
        self._check_move(task, "approve" if verdict.approved else "reject")
        attempt = task.history[-1]
        attempt.verdict, attempt.reviewer_id = verdict, reviewer_id
        task.feedback, task.error = verdict.feedback, None

    def redo(self, task: TeamTask, reason: str) -> None:
        """Open an approved attempt again. The merge queue hands it out, so it is never `ready`."""
        self._move(task, "redo")
        self.redos[task.id] = None
        attempt = task.history[-1]
        attempt.redo, attempt.verdict, attempt.reviewer_id = reason, None, None

    def reject(self, task: TeamTask) -> None:
        self._move(task, "reject")
        self.redos.pop(task.id, None)
        self._offer(task)

    def approve(self, task: TeamTask) -> None:
        self._move(task, "approve")
        self.redos.pop(task.id, None)
        for dependent in self._dependents.pop(task.id, ()):
            self._unmet[dependent.id] -= 1
            if not self._unmet[dependent.id]:
                del self._unmet[dependent.id]
                self._offer(dependent)

    def _replace(self, task: TeamTask, heirs: list[str]) -> None:
        """Have the task's dependents wait for all its replacements."""
        task.replaced_by = tuple(heirs)
        self.replaced += 1
        for dependent in self._dependents.pop(task.id, ()):
            added = [id_ for id_ in heirs if id_ not in dependent.depends_on]
            dependent.depends_on = [id_ for id_ in dependent.depends_on if id_ != task.id] + added
            self._unmet[dependent.id] += len(added) - 1
            for id_ in added:
                self._dependents[id_].append(dependent)

    def _offer(self, task: TeamTask) -> None:
        self.ready.put(task.id, self.positions[task.id], self._takers(task))

    def _move(self, task: TeamTask, move: str) -> None:
        target = self._check_move(task, move)
        self.counts[task.status] -= 1
        self.counts[target] += 1
        task.status = target

    def _check_move(self, task: TeamTask, move: str) -> TaskStatus:
        sources, target = MOVES[move]
        if task.status not in sources:
            raise BoardError(
                f"cannot {move} task {quote(task.id)}: "
                f"it is {task.status}, and must be {' or '.join(sources)}"
            )
        return target
