"""The way of a task from its worker to done: checks, review and the merge queue."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from teamrunner.core import events as ev
from teamrunner.core.board import Board, named_worker
from teamrunner.core.limits import TRIES
from teamrunner.core.queue import Crew, Takers, TaskQueue
from teamrunner.core.roster import MemberInfo, TeamRole
from teamrunner.core.tasks import MOVES, TaskStatus, TeamTask, ToolUse, Verdict

# By these, a run that is not isolated shows that its workers have files.
_FILE_TOOLS = frozenset({"read", "write", "edit", "bash"})


class Pipeline:
    """The part of a run's state that is about single tasks. Each public method folds one event."""

    def __init__(self, started: ev.RunStarted, tasks: Iterable[TeamTask]) -> None:
        self._max_rounds = started.config.max_rounds
        self._verification = started.verification
        self._seat(started.members)
        # The member whose call each task is in, or the engine.
        self.active: dict[str, str] = {}
        # The member whose review or redo was cut short. Only it has the steps to go on from.
        self.cut_short: dict[str, str] = {}
        self.unchecked: OrderedDict[str, None] = OrderedDict()
        self.checking: set[str] = set()
        self.unreviewed = TaskQueue()
        self.review_failures: dict[str, list[ev.ReviewFailed]] = {}
        self.reviews_failed: Counter[str] = Counter()
        self.unlanded: OrderedDict[str, None] = OrderedDict()
        # The ids of the tasks that have landed, in that order, and the files that they changed.
        self.landed: list[str] = []
        self.changed_files: set[str] = set()
        # Checks and landings that the budget refused, each with its queue, until the run resumes.
        self._starved: dict[str, OrderedDict[str, None]] = {}
        # The task that holds the merge queue, from its landing to the end of any redo.
        self.merging: str | None = None
        # Whether the latest call to start was a review: the phase, under the rounds schedule.
        self.reviewing = False

        self.board = Board(self._workers_for)
        self.board.adopt(tasks)
        for task in self.board.tasks.values():
            if task.status is TaskStatus.IN_PROGRESS:
                self.board.release(task)
            elif task.status is TaskStatus.IN_REVIEW:
                self._await_checks(task)

    @property
    def unjudged(self) -> int:
        """The number of tasks that have started and will need a review."""
        waiting = len(self.unchecked) + len(self.checking) + len(self.unreviewed.tickets)
        return self.workers.busy + self.leads.busy + waiting + self.reviewers.busy

    @property
    def has_work_waiting(self) -> bool:
        board = self.board
        return bool(board.ready.tickets or board.waiting_redos() or self.unreviewed.tickets)

    def exhausted(self) -> list[TeamTask]:
        """Return the workers' tasks that have used up their attempts and are not replaced."""
        return [task for task in self.board.work.values() if self.is_exhausted(task)]

    def is_exhausted(self, task: TeamTask) -> bool:
        if task.status is not TaskStatus.REJECTED or task.replaced_by:
            return False
        if task.id not in self.board.outputs:
            return task.attempts >= self._max_rounds
        # As with a plan, a lead's replies that cannot be used at all have tries of their own.
        unusable = sum(attempt.error is not None for attempt in task.history)
        return unusable >= TRIES or task.attempts - unusable >= self._max_rounds

    @property
    def output_is_open(self) -> bool:
        """Whether the lead has an attempt to make, once an output is due."""
        task = self.board.output
        return task is None or (task.status in MOVES["claim"][0] and not self.is_exhausted(task))

    def redoer_for(self, task_id: str) -> MemberInfo | None:
        """Return a free member who may redo the task."""
        task, member_id = self.board.tasks[task_id], self.cut_short.get(task_id)
        crew = self.leads if task_id in self.board.outputs else self.workers
        return crew.first_free((member_id,) if member_id else named_worker(task) or self._writers)

    def does_work(self, member_id: str) -> bool:
        return member_id in self.workers.seats or member_id in self.leads.seats

    def reviewers_for(self, task_id: str) -> Takers:
        if member_id := self.cut_short.get(task_id):
            return (member_id,)
        if not (failures := self.review_failures.get(task_id)):
            return None
        others = self.reviewers.other_than(failure.member_id for failure in failures)
        return others if len(failures) < TRIES else ()

    def resumed(self, event: ev.RunResumed) -> None:
        self._seat(event.members)
        self.review_failures.clear()
        if (output := self.board.output) and output.error and self.is_exhausted(output):
            self.board.output = None
        for task_id, queue in self._starved.items():
            queue[task_id] = None
        self._starved.clear()
        queued = self.unchecked.keys() | self.unlanded.keys()
        for task in self.board.tasks.values():
            if task.status is TaskStatus.IN_REVIEW and task.id not in queued:
                task.error = None
                self._await_review(task.id)

    def task_started(self, event: ev.TaskStarted) -> None:
        if event.task_id in self.board.redos:
            self.merging = event.task_id
        else:
            self.reviewing = False
        self._crews[event.member_id].take(event.member_id)
        self.active[event.task_id] = event.member_id
        self.board.claim(self.board.tasks[event.task_id], event.member_id)

    def tool_called(self, event: ev.ToolCalled) -> None:
        if event.task_id and self.does_work(event.member_id):
            use = ToolUse(event.call_id, event.tool, event.arguments)
            self.board.tasks[event.task_id].history[-1].tool_calls += (use,)

    def tool_returned(self, event: ev.ToolReturned) -> None:
        if event.task_id and self.does_work(event.member_id):
            uses = reversed(self.board.tasks[event.task_id].history[-1].tool_calls)
            for use in uses:
                if use.call_id == event.call_id and use.succeeded is None:
                    use.succeeded, use.output = not event.is_error, event.output
                    break

    def task_submitted(self, event: ev.TaskSubmitted) -> None:
        task = self._settle(event.task_id)
        self.board.complete(task, event.result)
        self._await_checks(task)

    def task_failed(self, event: ev.TaskFailed) -> None:
        task = self._settle(event.task_id)
        task.history[-1].notes, task.history[-1].refused = event.notes, event.refused
        self.board.fail(task, event.error)
        self._leave_merge_queue(task.id)

    def output_written(self, event: ev.OutputWritten) -> None:
        """An older recording or Temporal history has an output that nobody judged."""
        for task in self.board.outputs.values():
            if task.status is TaskStatus.IN_PROGRESS:
                self.board.complete(self._settle(task.id), event.output)
                self.board.approve(task)

    def checks_started(self, event: ev.ChecksStarted) -> None:
        del self.unchecked[event.task_id]
        self.checking.add(event.task_id)
        self.active[event.task_id] = ev.ENGINE

    def checks_passed(self, event: ev.ChecksPassed) -> None:
        attempt = self._settle(event.task_id).history[-1]
        attempt.checks, attempt.diff = event.checks, event.diff
        self._await_review(event.task_id)

    def review_started(self, event: ev.ReviewStarted) -> None:
        self.reviewing |= event.task_id not in self.board.redos
        self.reviewers.take(event.member_id)
        self.active[event.task_id] = event.member_id
        self.unreviewed.discard(event.task_id)

    def review_failed(self, event: ev.ReviewFailed) -> None:
        task = self._settle(event.task_id)
        self.reviews_failed[task.id] += 1
        failures = self.review_failures.setdefault(task.id, [])
        failures.append(event)
        if len(failures) == TRIES:
            task.error = f"no verdict in {TRIES} reviews: {event.reason}"
            self._leave_merge_queue(task.id)
        self._await_review(task.id)

    def task_approved(self, event: ev.TaskApproved) -> None:
        task = self._judge(event, Verdict(True, event.feedback))
        if self._verification.isolated:
            self.unlanded[task.id] = None
        else:
            self.board.approve(task)

    def task_rejected(self, event: ev.TaskRejected) -> None:
        task = self._judge(event, Verdict(False, event.feedback))
        if event.checks:
            task.history[-1].checks, task.history[-1].diff = event.checks, event.diff
        self.board.reject(task)
        self._leave_merge_queue(task.id)

    def landing_started(self, event: ev.LandingStarted) -> None:
        del self.unlanded[event.task_id]
        self.merging = event.task_id
        self.active[event.task_id] = ev.ENGINE

    def task_landed(self, event: ev.TaskLanded) -> None:
        task = self._settle(event.task_id)
        task.branch, task.commit = self._verification.branch, event.commit
        self.landed.append(task.id)
        self.changed_files.update(event.files)
        self.board.approve(task)
        self._leave_merge_queue(task.id)

    def task_bounced(self, event: ev.TaskBounced) -> None:
        task = self._settle(event.task_id)
        self.board.redo(task, event.reason)
        # Should the redo fail with an error, this is what the next attempt has to mend.
        task.feedback = event.reason

    def work_kept(self, event: ev.WorkKept) -> None:
        self.board.tasks[event.task_id].branch = event.branch

    def call_cut(self, event: ev.CallCut) -> None:
        assert event.task_id is not None
        was_checking = event.task_id in self.checking
        task = self._settle(event.task_id)
        if self.does_work(event.member_id):
            self.board.release(task)
            if task.id in self.board.redos:
                self.cut_short[task.id] = event.member_id
        elif event.member_id != ev.ENGINE:
            self.cut_short[task.id] = event.member_id
            if not event.out_of_budget:
                self._await_review(task.id)
        else:
            queue = self.unchecked if was_checking else self.unlanded
            if event.out_of_budget:
                self._starved[task.id] = queue
            else:
                queue[task.id] = None

    def _seat(self, seats: tuple[MemberInfo, ...]) -> None:
        crews = {role: Crew(seat for seat in seats if seat.role is role) for role in TeamRole}
        self.leads, self.workers = crews[TeamRole.LEAD], crews[TeamRole.WORKER]
        self.reviewers = crews[TeamRole.REVIEWER]
        self._crews = {seat.id: crews[seat.role] for seat in seats}
        workers = self.workers.seats.values()
        self.has_files = self._verification.isolated or any(
            not _FILE_TOOLS.isdisjoint(seat.tools) for seat in workers
        )
        # Nothing says which tasks need writing, so one that names no worker goes to one who can.
        writers = tuple(seat.id for seat in workers if seat.writes)
        self._writers = writers if self.has_files and 0 < len(writers) < len(workers) else None

    def _settle(self, task_id: str) -> TeamTask:
        """End whatever call the task is in."""
        if (member_id := self.active.pop(task_id, ev.ENGINE)) != ev.ENGINE:
            self._crews[member_id].release(member_id)
        self.checking.discard(task_id)
        self.cut_short.pop(task_id, None)
        return self.board.tasks[task_id]

    def _judge(self, event: ev.TaskEvent, verdict: Verdict) -> TeamTask:
        task = self._settle(event.task_id)
        self.unreviewed.discard(task.id)
        self.review_failures.pop(task.id, None)
        self.board.note_verdict(task, verdict, event.member_id)
        return task

    def _await_checks(self, task: TeamTask) -> None:
        if task.check or self._verification.checks or self._verification.isolated:
            self.unchecked[task.id] = None
        else:
            self._await_review(task.id)

    def _await_review(self, task_id: str) -> None:
        self.unreviewed.put(task_id, self.board.positions[task_id], self.reviewers_for(task_id))

    def _leave_merge_queue(self, task_id: str) -> None:
        if self.merging == task_id:
            self.merging = None

    def _workers_for(self, task: TeamTask) -> Takers:
        if task.attempts >= self._max_rounds or task.assignee in self.leads.seats:
            return ()
        interrupted = self.board.interrupted.get(task.id)
        if task.assignee is not None or not (task.history or interrupted):
            return named_worker(task) or self._writers
        # A call that was cut short goes on from its last step, which only its own member has.
        last, seats = interrupted or task.history[-1], self.workers.seats
        seat = seats.get(last.member_id)
        if seat and (interrupted or seat.own_workspace):
            return (seat.id,)
        able = self._writers or tuple(seats)
        if last.error is not None:
            failed = {attempt.member_id for attempt in task.history if attempt.error is not None}
            able = tuple(id_ for id_ in able if id_ not in failed) or able
        # The task may need a tool that nobody who has tried it has.
        tried = {
            tool for a in task.history if a.member_id in seats for tool in seats[a.member_id].tools
        }
        able = tuple(id_ for id_ in able if not tried.issuperset(seats[id_].tools)) or able
        return able if len(able) < len(seats) else None
