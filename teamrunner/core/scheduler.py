"""Every decision of a run: what is started, when, and when the run is over."""

from collections import OrderedDict
from collections.abc import Sequence

from teamrunner.core import consensus, requests
from teamrunner.core import events as ev
from teamrunner.core.assurance import is_below, remedy, weakest
from teamrunner.core.budget import Budget
from teamrunner.core.errors import listed
from teamrunner.core.forecast import affords
from teamrunner.core.inbox import Message, reached_nobody, takes, unused_answer
from teamrunner.core.limits import MAX_PLANS_RETURNED, TRIES
from teamrunner.core.queue import Pool, Takers
from teamrunner.core.roster import MemberInfo, Revision
from teamrunner.core.stages import CallRequest, Purpose
from teamrunner.core.state import RESUMABLE, RunState
from teamrunner.core.tasks import TaskStatus, feedback_of
from teamrunner.core.text import cut, quote

# The events to publish, and the calls to make.
Step = tuple[list[ev.Event], list[CallRequest]]

_NO_NEW_TASK = "the lead added no task for the follow-up, so only the unfinished tasks will see it"
_MAX_REASONS_CHARS = 20_000


class Scheduler:
    """Takes what happened and the time, and gives back events to publish and calls to make.

    A driver answers each call with one event. It cancels all calls once `state.stopping` is set,
    and calls `end` once `outcome` is. While the run is `idle`, the driver either keeps it open for
    messages or stops it with `waiting`. The scheduler changes the state only by applying events.
    """

    def __init__(self, state: RunState) -> None:
        self.state = state
        # In order of starting; the values are unused.
        self.in_flight: dict[CallRequest, None] = {}
        # While a driver sets this, no call starts and only a stop ends the run.
        self.paused = False
        # How the run ends, once it has nothing in flight and nothing that it may start.
        self.outcome: ev.RunEnded | None = None
        # Whether only an answer from the inbox can move the run on.
        self.idle = False
        # By question id, the call that is waiting for it now.
        self._askers: dict[str, CallRequest] = {}
        # By member, the calls that have an answer and need a slot, each with those questions.
        self._answered: dict[tuple[Purpose, str], OrderedDict[CallRequest, list[str]]] = {}
        self._now = 0.0
        self._events: list[ev.Event] = []
        self._requests: list[CallRequest] = []

    def start(self, remarks: Sequence[ev.Remark], now: float) -> Step:
        """Begin a new run."""
        return self._open([self.state.started, *remarks], now)

    def resume(
        self,
        members: tuple[MemberInfo, ...],
        budget: Budget | None,
        remarks: Sequence[ev.Remark],
        now: float,
        unread: Sequence[Message] = (),
        follow_up: str | None = None,
        revision: Revision | None = None,
    ) -> Step:
        """Resume a run whose state was folded from its journal, with what was sent meanwhile.

        A `follow_up` that the run is still at work on counts once.
        """
        lost = [
            ev.CallCut(
                task_id=task_id,
                member_id=call.member_id,
                attempt_id=call.began.attempt_id,
                call=call.began.call,
            )
            for task_id, call in self.state.calls.items()
        ]
        resumed = ev.RunResumed(members, budget, self.state.running_seconds, revision)
        # A cancel is not meant for this life if it came too late for the last, or before a message.
        is_new = follow_up not in (None, self.state.open_follow_up)
        if is_new or self.state.is_over or self.state.is_cancelled:
            unread = [each for each in unread if not isinstance(each, ev.RunStopping)]
        self._now = now
        for event in (*lost, resumed, *remarks):
            self._record(event)
        if not (follow_up and is_new):
            return self._open([], now, unread)
        # A plan that was approved before the follow-up came stays approved.
        self._take_all([each for each in unread if isinstance(each, ev.QuestionAnswered)])
        guidance = [each for each in unread if isinstance(each, ev.GuidanceGiven)]
        return self._open([ev.FollowedUp(follow_up)], now, guidance)

    def unpause(self, now: float) -> Step:
        """Continue a run that was paused until no call was in flight. Its tries still count."""
        return self._open([], now)

    def step(self, event: ev.Event, now: float, request: CallRequest | None = None) -> Step:
        """Take one event: from the call of `request`, or else a remark, a new task or a stop."""
        if self.state.ended:
            return [], []
        self._now = now
        if isinstance(event, ev.Activity):
            assert request is not None
            self._record_activity(event, request)
        elif isinstance(event, ev.Remark):
            self._record(event)
        elif self.outcome is None:
            if isinstance(event, ev.Asking):
                if request in self.in_flight:
                    self._on_asking(event, request)
            elif isinstance(event, ev.RunStopping):
                if self.state.stopping is None:
                    self._record(event)
            else:
                if request:
                    del self.in_flight[request]
                    if self._askers:
                        self._forget_questions(request)
                    if self.state.asked_in and not isinstance(event, ev.CallCut):
                        self._warn_of_unused_answers(request)
                if self.state.guidance and isinstance(event, ev.TaskApproved | ev.TaskRejected):
                    event = requests.with_latest_guidance(event, self.state)
                elif self.state.unplanned and isinstance(event, ev.Planned) and not event.tasks:
                    self._record(ev.Notice(_NO_NEW_TASK))
                if request and request.candidate:
                    event = consensus.for_candidate(event, self.state)
                self._record(event, request)
            self._decide()
        return self._flush()

    def receive(self, message: Message, now: float) -> Step:
        """Take a message from the inbox, in a run that is not ending. A stale one is dropped."""
        return self._open([], now, [message])

    def end(
        self, cleanup: Sequence[ev.WorkKept | ev.Notice], now: float, unread: Sequence[Message] = ()
    ) -> Step:
        """Record what became of unlanded work and of unread guidance, and then the outcome."""
        state, outcome = self.state, self.outcome
        assert outcome is not None
        self._now = now
        late = [state.guidance[place] for place in sorted(state.unread_guidance)]
        late += [each for each in unread if isinstance(each, ev.GuidanceGiven)]
        warnings = () if outcome.stop_reason in RESUMABLE else map(reached_nobody, late)
        for event in (*cleanup, *warnings, outcome):
            self._record(event)
        return self._flush()

    def _open(
        self, events: Sequence[ev.Event], now: float, messages: Sequence[Message] = ()
    ) -> Step:
        self._now = now
        for event in events:
            self._record(event)
        self._take_all(messages)
        self._decide()
        return self._flush()

    def _decide(self) -> None:
        state = self.state
        if state.proposal is not None and not state.started.verification.approves_plans:
            self._record(ev.Planned(state.proposal))
        if state.unplanned and not (state.lead or state.returned_plans) and state.proposal is None:
            self._record(requests.plan_without_a_lead(state))
        while state.undecided:
            self._record(consensus.compare(state, state.board.tasks[next(iter(state.undecided))]))
        if not state.reviewers.members:
            for task_id in list(state.waiting[Purpose.REVIEW].tickets):
                for event in requests.unreviewed(state, state.board.tasks[task_id]):
                    self._record(event)
        if (
            (task := state.board.output_task)
            and task.status is TaskStatus.DONE
            and state.lacks_output
        ):
            self._record(ev.OutputWritten(task.result or "", member_id=task.assignee or ""))
        self.idle = False
        if state.stopping is None:
            if self._answered:
                self._continue_calls()
            if self.paused:
                return
            if None not in state.calls and None not in state.parked:
                if state.planned and state.proposal is None and not state.unplanned:
                    self._start_task_calls()
                    if not (self.in_flight or state.parked):
                        self._start_run_call()
                elif not self.in_flight:
                    self._start_run_call()
            # No answer to a task's question would help a run that cannot get its plan.
            lacks_plan = state.unplanned and not (self.in_flight or None in state.parked)
            self.idle = bool(state.questions) and state.is_idle and not lacks_plan
        if not (self.in_flight or self.idle):
            self.outcome = ev.RunEnded(*self._stop_reason())
            if state.stopping and self.outcome.stop_reason == "cancelled":
                self.outcome.interrupted = state.stopping.interrupted
            # Putting the copies away takes time, in which nothing else may happen.
            if state.started.verification.isolated and state.stopping is None:
                self._record(ev.RunStopping(self.outcome.stop_reason, self.outcome.error))

    def _start_task_calls(self) -> None:
        state = self.state
        self._fill(Purpose.CHECK)
        if state.started.verification.quorum:
            self._fill(Purpose.BLIND_TESTS)
        if state.started.verification.isolated:
            self._move_merge_queue()
        if state.config.schedule == "pipelined":
            self._fill(Purpose.REVIEW)
            self._fill(Purpose.WORK)
        else:
            judging = state.reviewers.busy or state.waiting[Purpose.REVIEW] or state.merging
            if not (state.reviewing and judging):
                self._fill(Purpose.WORK)
            if not (state.workers.busy or state.pools[Purpose.CHECK].busy):
                self._fill(Purpose.REVIEW)
        # A redo that the budget holds back must not keep approved work from landing.
        if not self.in_flight and (task_id := state.waiting[Purpose.LAND].first_for(ev.ENGINE)):
            self._offer(Purpose.LAND, task_id, state.pools[Purpose.LAND], None)

    def _fill(self, purpose: Purpose) -> None:
        """Start calls of a stage while a task waits, a member is free and the budget has room."""
        state = self.state
        pool, waiting = state.pools[purpose], state.waiting[purpose]
        while (
            waiting.tickets and (match := pool.match(waiting)) and affords(state, purpose, match[0])
        ):
            self._start(*requests.FOR_TASK[purpose](state, match[0], state.board.tasks[match[1]]))

    def _move_merge_queue(self) -> None:
        """Move on the one task that holds the merge queue, ahead of all others and in any phase."""
        state, approved = self.state, self.state.waiting[Purpose.LAND]
        redos = [id_ for id_ in state.board.waiting_redos() if id_ not in state.parked]
        task_id = state.merging or (redos[0] if redos else approved.first_for(ev.ENGINE))
        if task_id is None:
            return
        if task_id in approved:
            self._offer(Purpose.LAND, task_id, state.pools[Purpose.LAND], None)
        elif task_id in state.waiting[Purpose.REVIEW]:
            self._offer(Purpose.REVIEW, task_id, state.reviewers, state.reviewers_for(task_id))
        elif task_id in redos:
            pool = state.leads if task_id in state.board.output_tasks else state.workers
            self._offer(Purpose.WORK, task_id, pool, state.redoers_for(task_id))

    def _offer(self, purpose: Purpose, task_id: str, pool: Pool, takers: Takers) -> None:
        """Start one task's call, if one of `takers` is free and the budget has room."""
        state = self.state
        if (member := pool.first_free(takers)) and affords(state, purpose, member):
            self._start(*requests.FOR_TASK[purpose](state, member, state.board.tasks[task_id]))

    def _start_run_call(self) -> None:
        """With no task under way, take the next step for the run as a whole, if there is one."""
        state, returned, lead = self.state, self.state.returned_plans, self.state.lead
        if lead and (len(state.plan_failures) == TRIES or not affords(state, Purpose.PLAN, lead)):
            lead = None
        if state.proposal is not None:
            if not state.out_of_budget:
                self._start(*requests.approval(state))
        elif returned and (state.plans_returned == MAX_PLANS_RETURNED or not state.lead):
            self._record(ev.RunStopping("plan_refused", returned[-1][1] or None))
        elif (
            not state.planned
            or state.unplanned
            or (state.may_replan and not state.has_work_waiting)
        ):
            if lead:
                self._start(*requests.plan(state, lead))
        elif state.lacks_output:
            if lead and state.output_is_due:
                if state.board.output_task is None:
                    self._record(requests.output_task(state, lead))
                assert state.board.output_task is not None
                self._start(*requests.FOR_TASK[Purpose.WORK](state, lead, state.board.output_task))
        elif state.board.all_done and state.lacks_final_checks and not state.out_of_budget:
            self._start(*requests.final_checks(state))

    # Questions and guidance

    def _on_asking(self, event: ev.Asking, request: CallRequest) -> None:
        state = self.state
        event.task_id, event.member_id = request.task_id, request.member.id
        match event:
            case ev.QuestionAsked(question=question):
                if question.id not in state.questions:
                    event.question = state.tool_verdicts.noted_in(question)
                    self._record(event, request)
                self._askers[question.id] = request
                self._hand_over(question.id)
            case ev.CallWaiting():
                # An answer may have overtaken this.
                if all(id_ in self._askers for id_ in event.question_ids):
                    self._record(event, request)
            case ev.CallContinued():
                if self._askers.pop(event.question_id, None) and state.stopping is None:
                    self._record(event, request)
            case ev.GuidanceGiven():
                # A call that starts again leaves its notes again.
                note = (request.id, event.text, event.for_task)
                said = ((each.call, each.text, each.for_task) for each in state.guidance)
                if note not in said and takes(state, event):
                    self._record(event, request)

    def _take_all(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if takes(self.state, message):
                self._take(message)
            elif isinstance(message, ev.GuidanceGiven):
                self._record(reached_nobody(message))
            elif isinstance(message, ev.QuestionAnswered) and (
                message.question_id not in self.state.answered
            ):
                self._record(unused_answer(message.question_id))

    def _take(self, message: Message) -> None:
        if isinstance(message, ev.QuestionAnswered):
            asked = self.state.questions[message.question_id]
            message.task_id, message.call = asked.task_id, asked.call
            self._record(message)
            self._hand_over(message.question_id)
        else:
            self._record(message)

    def _hand_over(self, question_id: str) -> None:
        """If a call waits for this question and it has an answer, have the call continue."""
        request = self._askers.get(question_id)
        if request is None or self.state.questions[question_id].answer is None:
            return
        if self.state.calls[request.task_id].waits:
            calls = self._answered.setdefault((request.purpose, request.member.id), OrderedDict())
            calls.setdefault(request, []).append(question_id)
        elif self.state.stopping is None:
            self._continue(request, question_id)

    def _continue_calls(self) -> None:
        """Give free slots to calls that have their answers, before any new call."""
        for key, calls in list(self._answered.items()):
            while calls:
                call = self.state.calls[(request := next(iter(calls))).task_id]
                if call.waits and not call.pool.first_free((call.member_id,)):
                    break
                for question_id in calls.pop(request):
                    self._continue(request, question_id)
            else:
                del self._answered[key]

    def _continue(self, request: CallRequest, question_id: str) -> None:
        if self._askers.pop(question_id, None):
            member_id = request.member.id
            event = ev.CallContinued(question_id, task_id=request.task_id, member_id=member_id)
            self._record(event, request)

    def _warn_of_unused_answers(self, request: CallRequest) -> None:
        for asked in self.state.asked_in.get(request.id, ()):
            if asked.answer is not None and not asked.taken:
                self._record(unused_answer(asked.question.id))

    def _forget_questions(self, request: CallRequest) -> None:
        if calls := self._answered.get((request.purpose, request.member.id)):
            calls.pop(request, None)
        for asked in self.state.asked_in.get(request.id, ()):
            self._askers.pop(asked.question.id, None)

    # Ending the run, and recording events

    def _stop_reason(self) -> tuple[ev.StopReason, str | None]:
        """Say why the run ends, and what went wrong if that needs words."""
        state, stopping = self.state, self.state.stopping
        if stopping and (stopping.reason == "error" or not state.finished):
            return stopping.reason, stopping.error
        if state.finished:
            required = state.config.require
            if required and is_below(state.assurance, required):
                return "low_assurance", _shortfall(state)
            return "done", None
        if len(state.plan_failures) == TRIES:
            reason = state.plan_failures[-1].reason
            return "error", f"the lead gave no usable plan in {TRIES} tries: {reason}"
        if (output := state.board.output_task) and output.error and state.is_exhausted(output):
            return "error", f"the lead gave no usable output in {TRIES} tries: {output.error}"
        # Only the budget can be what holds back a call that is due.
        planning = not state.planned or state.unplanned or state.may_replan
        if state.out_of_budget or planning or state.output_is_due or state.has_work_waiting:
            return "budget", None
        if stuck := state.review_failures:
            reason = next(iter(stuck.values()))[-1].reason
            return "error", f"no verdict on {listed(stuck)} in {TRIES} reviews: {reason}"
        if state.failed_checks:
            return "checks_failed", feedback_of(state.failed_checks)
        if blocked := state.board.blocked.values():
            label = "{0}: {1}" if len(blocked) > 1 else "{1}"
            reasons = "\n".join(label.format(task.id, task.error) for task in blocked)
            return "blocked", cut(reasons, _MAX_REASONS_CHARS)
        if state.held:
            return "low_assurance", _shortfall(state)
        return "max_rounds", None

    def _start(self, event: ev.Event, request: CallRequest) -> None:
        self._record(event, request)
        request.guidance_read = self.state.calls[request.task_id].guidance_read
        if saved := self.state.steps.get(request.id):
            request.steps = tuple(s.step for s in saved if s.member_id == request.member.id)
        if request.cuts and not request.member.reads_cuts:
            self._record(_unread_cuts(request), request)
        self.in_flight[request] = None
        self._requests.append(request)

    def _record_activity(self, activity: ev.Activity, request: CallRequest) -> None:
        activity.member_id = request.member.id
        if request in self.in_flight:
            activity.task_id = request.task_id
            self._record(activity, request)
        # Usage that comes after a call's end counts for the member, as its attempt may be gone.
        elif isinstance(activity, ev.UsageReported):
            activity.call = request.id
            self._record(activity)

    def _record(self, event: ev.Event, request: CallRequest | None = None) -> None:
        state = self.state
        if request:
            event.attempt_id, event.call = request.attempt_id, request.id
        event.run_id, event.seq, event.time = state.started.run_id, state.seq + 1, self._now
        state.apply(event)
        self._events.append(event)

    def _flush(self) -> Step:
        step = self._events, self._requests
        self._events, self._requests = [], []
        return step


def _shortfall(state: RunState) -> str:
    """Say which work lacks the required grade, and how it can still get it."""
    required = state.config.require
    weak = [task for task in state.done_tasks() if is_below(task.assurance, required)]
    weak += [state.board.tasks[task_id] for task_id in state.held]
    why = f"no check vouches for {listed(task.id for task in weak) or 'the output'}"
    if vacuous := [task.id for task in weak if task.baseline and task.baseline.passed]:
        why += f" (the lead's check for {listed(vacuous)} passed before any work)"
    if compared := [
        each.comparison for task in weak for each in task.history[-1:] if each.candidates
    ]:
        why += f", and {compared[0]}"
    grade = weakest(state.held.values()) if state.held else state.assurance
    lacking = "checked" if state.started.verification.quorum else required
    kept = "that work has not landed, and is kept; " if state.held else ""
    return (
        f'the result is "{grade}", and "{required}" is required: {why}; {kept}'
        f"resume the run with a final check, or start anew with {remedy(lacking)}"
    )


def _unread_cuts(request: CallRequest) -> ev.Notice:
    about = f" on {quote(request.task_id)}" if request.task_id else ""
    message = (
        f"the prompt for {quote(request.member.id)}{about} did not fit its context, and it cannot "
        f"read what was cut from {listed(request.cuts)}; give it a model with a larger context or "
        "tools, or make the tasks smaller"
    )
    return ev.Notice(message, task_id=request.task_id, member_id=request.member.id)
