"""Drives the scheduler with no I/O, and judges it from outside, by the calls that it starts."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from random import Random

from teamrunner import TaskStatus, TeamConfig, TeamRole, Usage
from teamrunner.core import events as ev
from teamrunner.core import prompts, requests
from teamrunner.core.plans import read_tasks
from teamrunner.core.result import result_of
from teamrunner.core.roster import Copies, MemberInfo, Revision, Verification
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.stages import STAGES, Purpose
from teamrunner.core.start import first_plan
from teamrunner.core.state import CallInFlight, RunState
from teamrunner.core.tasks import CheckResult, Verdict
from teamrunner.core.window import Window
from tests.core.conversation import Call, Conversation, answer_to, asked, questions_of
from tests.core.evidence import Evidence, check_results

MAX_STEPS = 20_000
BEGINNINGS = {stage.begins for stage in STAGES}
BLOCKED = object()
RULES = requests.ReplyRules(may_run=lambda worker_id, command: True)


@dataclass
class Case:
    config: TeamConfig
    members: tuple
    plan: list
    ready_plan: bool
    trouble: float  # how often a call goes wrong
    meddling: float  # how often something happens from outside
    max_calls: int | None
    seed: int
    verification: Verification
    asking: float  # how often a call asks a person
    talking: float  # how often the user or a member says something
    follow_ups: int


def case_of(seed):
    rng = Random(seed)

    def members(role, least):
        return [
            MemberInfo(
                f"{role}-{n}",
                role,
                rng.randint(1, 3),
                own_workspace=rng.random() < 0.5,
                writes=rng.choice([True, True, False]),
            )
            for n in range(rng.randint(least, 3))
        ]

    workers, reviewers = members(TeamRole.WORKER, 1), members(TeamRole.REVIEWER, 0)
    density = rng.choice([0, 0.2, 0.7])
    checking = Random(seed + 1).choice([0.1, 0.1, 1])
    plan = [
        {
            "id": f"t{n}",
            "description": f"do {n}",
            "depends_on": [f"t{m}" for m in range(n) if rng.random() < density],
            "assignee": rng.choice(workers).id if rng.random() < 0.2 else None,
            "check": "make test" if rng.random() < checking else None,
            "combines": rng.random() < 0.3,
            "changes_tests": rng.random() < 0.2,
        }
        for n in range(rng.randint(1, 12))
    ]
    rng.shuffle(plan)
    ready_plan = rng.random() < 0.5
    has_lead = not ready_plan or rng.choice([True, True, False])
    config = TeamConfig(
        max_rounds=rng.randint(1, 4),
        max_tasks=16,
        max_replans=rng.randint(0, 2 * has_lead),
        schedule=rng.choice(["rounds", "pipelined"]),
        synthesize=has_lead and rng.random() < 0.5,
        require=Random(seed + 2).choice([None, None, None, "reviewed", "agreed", "checked"]),
    )
    return Case(
        config,
        (*[MemberInfo("lead", TeamRole.LEAD)] * has_lead, *workers, *reviewers),
        plan,
        ready_plan=ready_plan,
        trouble=rng.choice([0, 0.1, 0.4, 0.8]),
        meddling=rng.choice([0, 0.02, 0.1]),
        max_calls=rng.choice([None, None, rng.randint(1, 40)]),
        seed=seed,
        verification=Verification(
            checks=rng.choice([(), ("lint",)]),
            final_checks=rng.choice([(), ("tests",)]),
            **rng.choice([{}, {}, {"branch": "b"}, {"copies": Copies("/app", "key")}]),
            approves_plans=rng.choice([False, False, True]),
        ),
        asking=rng.choice([0, 0.1, 0.5]),
        talking=rng.choice([0, 0.1]),
        follow_ups=rng.choice([0, 0, 1, 2]),
    )


def begin(case):
    started = ev.RunStarted("goal", "team", case.config, case.members, (), None, {}, run_id="r")
    started.verification = case.verification
    started.plan = first_plan(started, case.plan if case.ready_plan else None)
    return Scheduler(RunState(started, ()))


def new_plan(state, rng):
    """What a lead might answer about failed tasks, a failed final check or a follow-up."""
    failed = [task.id for task in state.exhausted()]
    wanted = [[id_] for id_ in failed if rng.random() < 0.8 for _ in range(rng.randint(1, 2))]
    if state.unplanned:
        wanted.append([])
    elif not failed:
        wanted = [[]] * rng.randint(0, 1)
    return [
        {
            "id": f"new-{len(state.board.tasks) + n}",
            "description": "again",
            "depends_on": [],
            "assignee": None,
            "replaces": replaces,
            "check": rng.choice([None, "make more"]),
            "changes_tests": rng.random() < 0.5,
        }
        for n, replaces in enumerate(wanted)
    ]


def answer(request, state, case, rng, troubled):
    """End the call well or, if `troubled`, in one of the ways that it can go wrong.

    Returns the event, and for the witness what the call itself gave: a reply, or whether it passed.
    """
    match request.purpose:
        case Purpose.CHECK | Purpose.FINAL_CHECKS:
            results = check_results(request, case.verification, rng, passed=not troubled)
            return requests.checked(request, results), not troubled
        case Purpose.WORK if troubled and request.member.id != "lead" and rng.random() < 0.15:
            return requests.failed(request, "it cannot be done", blocked=True), BLOCKED
        case Purpose.LAND if troubled:
            return requests.not_landed(request, "conflict", state), False
        case Purpose.LAND:
            return ev.TaskLanded("c", (request.task_id,), task_id=request.task_id), True
        case Purpose.APPROVE:
            verdict = Verdict(rng.random() >= 2 * case.trouble, "feedback")
            return requests.plan_judged(verdict, state), verdict.approved
        case Purpose.REVIEW if troubled and rng.random() < 0.5:
            reply = "REJECTED: no"
        case Purpose.PLAN if troubled and state.unplanned and rng.random() < 0.7:
            reply = '{"tasks": []}'
        case _ if troubled and rng.random() < 0.5:
            return requests.failed(request, "boom"), None
        case _ if troubled:
            reply = rng.choice([None, " "] if request.purpose is Purpose.WORK else ["{}", "Hm."])
        case Purpose.PLAN:
            reply = json.dumps({"tasks": new_plan(state, rng) if state.planned else case.plan})
        case Purpose.WORK:
            reply = "merged" if request.repeat else f"this is the result of {request.task_id}"
        case _:
            reply = "APPROVED"
    return requests.answered(request, reply, state, RULES), reply


class Witness:
    """What each task is waiting for, by the answers given, apart from the scheduler's own books."""

    def __init__(self, case):
        self.case = case
        self.needs, self.assignee, self.stage, self.own_check = {}, {}, {}, set()
        self.attempts = Counter()
        self.redone, self.replaced = set(), set()
        # The task whose redo everything else must wait for.
        self.redoing = None
        self.calls = self.plans = 0
        self.final_passed = False
        self.combining, self.may_change_tests, self.landed = set(), set(), []
        # The lead's tasks, the one that has every result behind it, and its replies of no use.
        self.outputs, self.output, self.unusable = set(), None, Counter()
        self.stands_for, self.said = defaultdict(set), Conversation(self)
        # Whether the latest follow-up has had no plan, and no worker or reviewer has been shown it.
        self.lacks_plan = self.unheard = False
        self.replans = 0
        self.evidence, self.blocked = Evidence(case), set()
        self.caller_holds_tests = case.ready_plan and not all(t["changes_tests"] for t in case.plan)

    def at(self, stage):
        return {id_ for id_, its in self.stage.items() if its == stage}

    @property
    def all_done(self):
        return self.at("done") | self.replaced | self.outputs == set(self.needs)

    @property
    def parts(self):
        done = self.at("done") - self.outputs
        combined = {each for id_ in done & self.combining for each in self.needs[id_]}
        return [id_ for id_ in self.needs if id_ in done - combined]

    def learn_output(self, task):
        assert self.all_done, "the output is begun before the work is done"
        assert list(task.depends_on) == self.parts, "the output is not written from every result"
        self.learn([task])
        self.outputs.add(task.id)
        self.output = task.id

    def learn(self, tasks):
        for task in tasks:
            self.output = None
            self.combining |= {task.id} if task.combines else set()
            if task.changes_tests:
                free = self.plans < 2 or self.lacks_plan or not self.caller_holds_tests
                inherited = task.replaces and self.may_change_tests.issuperset(task.replaces)
                assert free or inherited, "a replan lets the tests be changed"
                self.may_change_tests.add(task.id)
            self.needs[task.id], self.assignee[task.id] = set(task.depends_on), task.assignee
            self.stage[task.id], self.final_passed = Purpose.WORK, False
            self.evidence.line[task.id] = task.check
            self.own_check |= {task.id} if task.check else set()
        for old in {old for task in tasks for old in task.replaces}:
            spent = old in self.blocked or self.attempts[old] == self.case.config.max_rounds
            assert spent, "a live task is replaced"
            heirs = {task.id for task in tasks if old in task.replaces}
            assert old not in self.own_check or heirs & self.own_check, "a replan dodges a check"
            self.replaced.add(old)
            for heir in heirs:
                self.stands_for[heir] |= {old, *self.stands_for[old]}
            for needs in self.needs.values():
                needs |= heirs if old in needs else set()
                needs.discard(old)

    def hear(self, request, reply):
        if request.task is None:
            if request.purpose is Purpose.FINAL_CHECKS:
                self.final_passed = reply and self.all_done
            return
        id_, landing = request.task.id, request.purpose is Purpose.LAND
        if request.purpose is Purpose.WORK and id_ not in self.redone:
            self.attempts[id_] += 1
        answered = isinstance(reply, str) and bool(reply.strip())
        self.unusable[id_] += request.purpose is Purpose.WORK and not answered
        if request.purpose is Purpose.WORK and answered:
            self.said.workers[id_].add(request.member.id)
            self.said.last_work[id_] = request.id
        is_last = self.attempts[id_] >= self.case.config.max_rounds
        decides = reply == "APPROVED" or (reply == "REJECTED: no" and is_last)
        if decides and self.said.missed(id_, request.id):
            return
        self.evidence.hear(request, reply)
        self.blocked |= {id_} if reply is BLOCKED else set()
        self.landed += [id_] if landing and reply else []
        if landing and not reply and id_ not in self.redone:
            self.redone.add(id_)
            self.stage[id_], self.redoing = Purpose.WORK, id_
            return
        passed = reply in (True, "APPROVED")
        passed |= request.purpose is Purpose.WORK and answered
        stages = self.stages(id_)
        if passed and Purpose.REVIEW not in stages and self.is_overtaken(request) and not is_last:
            passed = False
        if passed:
            self.stage[id_] = stages[stages.index(request.purpose) + 1]
            if self.stage[id_] == "done":
                self.evidence.note_done(id_)
        elif request.purpose is not Purpose.REVIEW or reply == "REJECTED: no":
            self.stage[id_] = Purpose.WORK
            self.redone.discard(id_)
        if self.redoing == id_ and (self.stage[id_] == "done" or id_ not in self.redone):
            self.redoing = None

    def blockers_of(self, id_):
        found, due = set(), [id_]
        while due:
            due += (fresh := self.needs[due.pop()] - found)
            found |= fresh
        return found & self.blocked

    def is_overtaken(self, request):
        """With no reviewer: whether a result that is due a verdict missed a word to its task."""
        id_ = request.task.id
        last = Purpose.CHECK if Purpose.CHECK in self.stages(id_) else Purpose.WORK
        missed = self.said.missed(id_, self.said.last_work[id_]) if request.purpose is last else ()
        return any(each.for_task == id_ for each in missed)

    def stages(self, id_):
        verification = self.case.verification
        needed = {
            Purpose.WORK: True,
            Purpose.CHECK: verification.checks or verification.isolated or id_ in self.own_check,
            Purpose.REVIEW: any(member.role is TeamRole.REVIEWER for member in self.case.members),
            Purpose.LAND: verification.isolated,
            "done": True,
        }
        return [stage for stage in needed if needed[stage]]


class Simulation:
    """Plays a driver, its calls and the user, over all the lives of one run."""

    def __init__(self, case):
        self.case = case
        self.rng = Random(case.seed)
        self.seen = Witness(case)
        self.calls = []
        self.events = []
        self.aborted = False
        self.max_calls = case.max_calls
        # The tasks that have had a call interrupted, and what waits in the store for the next life.
        self.interrupted, self.unread = set(), []
        self.told = 0

    @property
    def in_flight(self):
        return [call.request for call in self.calls]

    @property
    def running(self):
        return [call.request for call in self.calls if call.has_slot]

    def run(self):
        """Return the `stop_reason` of each life that had one."""
        self.scheduler, endings = begin(self.case), []
        self.state = self.scheduler.state
        self.take(self.scheduler.start(self.room(), 0))
        for _ in range(MAX_STEPS):
            if not self.scheduler.outcome:
                self.move()
                continue
            self.take(self.scheduler.end([], len(self.events), self.unread))
            endings.append((result := self.check_the_end()).stop_reason)
            if not self.go_on(result):
                self.check_the_journal()
                return endings
        raise AssertionError("the run does not end")

    def move(self):
        rng, case = self.rng, self.case
        able = [call for call in self.calls if self.aborted or not call.needs_the_inbox]
        assert able or self.scheduler.idle, "the run is stuck, and has not ended"
        assert not (able and self.scheduler.idle), "the run counts as idle while a call is at work"
        self.check_nobody_idles()
        if rng.random() < case.meddling:
            self.meddle()
        elif rng.random() < case.talking and self.told < 12:
            self.tell()
        elif able and (rng.random() < 0.9 or not self.state.open_questions()):
            self.act(rng.choice(able))
        elif able or rng.random() < 0.8:
            questions = self.state.open_questions()
            assert questions, "the run waits for nothing"
            self.reply_to(rng.choice(questions))
        else:
            self.stop("waiting")

    def send(self, event, request=None):
        self.take(self.scheduler.step(event, len(self.events), request))

    def take(self, step):
        (events, requests_), seen = step, self.seen
        self.events += events
        started = {request.id: request for request in requests_}
        for event in events:
            seen.said.hear(event)
            match event:
                case ev.Planned():
                    seen.replans += seen.plans and not seen.lacks_plan
                    seen.plans += 1
                    seen.learn(event.tasks)
                    seen.lacks_plan = bool(self.state.unplanned)
                case ev.TaskPosted(member_id=ev.ENGINE):
                    seen.learn_output(event.task)
                case ev.FollowedUp():
                    seen.lacks_plan, seen.unheard, seen.replans = True, True, 0
                case ev.CallContinued(answered=True):
                    (call,) = (each for each in self.calls if each.request.id == event.call)
                    if not (call.has_slot or event.member_id == ev.ENGINE):
                        self.check_has_room(call.request)
                    del call.waits[event.question_id]
                    call.has_slot = True
                case _ if type(event) in BEGINNINGS:
                    self.check_start(request := started[event.call])
                    self.calls.append(Call(request, questions_of(self.case, request)))

    def room(self):
        limit = self.max_calls
        return [] if limit is None else [ev.BudgetLeft(None, None, limit - self.seen.calls)]

    # The user and the host

    def deliver(self, message):
        if self.state.stopping or self.scheduler.outcome:
            self.unread.append(message)
        else:
            self.take(self.scheduler.receive(message, len(self.events)))

    def reply_to(self, question):
        self.deliver(answer_to(question))
        if self.rng.random() < 0.2:
            self.deliver(answer_to(question, "no"))

    def tell(self):
        self.told += 1
        for_task = self.rng.choice([None, self.rng.choice([None, *self.seen.needs])])
        self.deliver(ev.GuidanceGiven(text := f"[guidance {self.told}]", for_task))
        said = self.seen.said
        known = [*said.warnings, *(getattr(e, "text", "") for e in said.guidance + self.unread)]
        assert any(text in each for each in known), "guidance is silently ignored"

    def stop(self, reason, *, interrupted=False):
        self.aborted = True
        self.send(ev.RunStopping(reason, None, interrupted))

    def meddle(self):
        rules, choice = self.state.plan_rules, self.rng.random()
        waiting = [call for call in self.calls if call.waits]
        if self.aborted:
            return
        if choice < 0.15:
            self.aborted = True
            self.deliver(ev.RunStopping("cancelled", None))
        elif choice < 0.3:
            # A host that stops cancels the calls first, and they give up on their questions.
            for call in waiting:
                self.note_cut(call)
                call.has_slot = True
                for id_ in list(call.waits):
                    self.send(ev.CallContinued(id_, answered=False), call.request)
            self.stop("cancelled", interrupted=True)
        elif choice < 0.45:
            for call in self.calls:
                self.note_cut(call)
            self.calls = []
            self.resume(self.rng.choice([None, *self.seen.said.follow_ups[-1:]]))
        elif choice < 0.7 and waiting:
            self.abandon(call := self.rng.choice(waiting), next(iter(call.waits)))
        elif (
            self.state.planned
            and self.state.proposal is None
            and len(rules.posted) < rules.max_tasks
        ):
            needs = [self.rng.choice(sorted(rules.posted.keys() - self.seen.replaced))]
            tasks = read_tasks([{"description": "more", "depends_on": needs}], rules)
            self.seen.learn(tasks)
            self.seen.caller_holds_tests = True
            self.send(ev.TaskPosted(tasks[0], task_id=tasks[0].id))

    def go_on(self, result):
        """Resume a run that has ended, if there is a reason to."""
        rng, sent = self.rng, len(self.seen.said.follow_ups)
        is_waiting = result.stop_reason == "waiting"
        if sent < self.case.follow_ups and (not is_waiting or rng.random() < 0.5):
            self.max_calls = self.max_calls and self.max_calls + rng.choice([0, 20])
            self.unread += [answer_to(each) for each in result.questions if rng.random() < 0.3]
            self.resume(f"[follow-up {sent}]")
        elif result.stop_reason == "low_assurance" and rng.random() < 0.5:
            self.resume(None)
        elif is_waiting or (result.stop_reason == "cancelled" and rng.random() < 0.7):
            self.unread += [answer_to(each) for each in result.questions if rng.random() < 0.7]
            self.resume(None)
        else:
            return False
        return True

    def resume(self, message):
        seen, unread, self.unread, self.aborted = self.seen, self.unread, [], False
        self.scheduler = Scheduler(RunState.fold(self.events))
        self.state = self.scheduler.state
        if seen.unusable[seen.output] == 3:
            seen.output = None
        if seen.redoing and self.state.board.tasks[seen.redoing].error:
            seen.redoing = None
        members, now = self.case.members, len(self.events)
        revision = self.deploy() if self.rng.random() < 0.3 else None
        self.take(self.scheduler.resume(members, None, self.room(), now, unread, message, revision))

    def deploy(self):
        """Change the checks, unless a result is between its work and its verdict."""
        seen, was = self.seen, self.case.verification
        if seen.at(Purpose.CHECK) or seen.at(Purpose.REVIEW):
            return None
        checks, final_checks = (
            self.rng.choice([(), (name,), ("new",)]) for name in ("lint", "tests")
        )
        self.case.verification = replace(was, checks=checks, final_checks=final_checks)
        seen.final_passed &= final_checks == was.final_checks
        return Revision(self.case.verification, None, None, None)

    # The calls

    def act(self, call):
        rng, request = self.rng, call.request
        talks = request.member.id != ev.ENGINE and rng.random() < 3 * self.case.talking
        if self.aborted and (call.waits or call.to_ask or rng.random() < 0.8):
            self.calls.remove(call)
            self.note_cut(call)
            if request.member.id != ev.ENGINE:
                self.pay(request)
            self.send(requests.interrupted(request), request)
        elif request.needs_baseline and request.task_id not in self.seen.evidence.failed_before:
            failed = self.seen.evidence.failed_before[request.task_id] = rng.random() < 0.6
            check = CheckResult(request.task.check, not failed)
            self.send(ev.BaselineChecked(check, task_id=request.task_id))
        elif call.waits:
            self.wait(call)
        elif talks:
            self.talk(request)
        elif call.to_ask:
            for question in call.to_ask.pop(0):
                call.waits[question.id] = question.kind != "text" and rng.random() < 0.5
                self.send(asked(question), request)
        else:
            self.calls.remove(call)
            if request.member.id != ev.ENGINE:
                self.pay(request)
            troubled = rng.random() < self.case.trouble
            event, reply = answer(request, self.state, self.case, rng, troubled)
            self.seen.hear(request, reply)
            self.send(event, request)

    def wait(self, call):
        """An approver answers, or leaves its question open; or the call gives up its slot."""
        deciding = next((id_ for id_, attended in call.waits.items() if attended), None)
        if deciding and self.rng.random() < 0.7:
            if deciding not in self.seen.said.answers and self.rng.random() < 0.7:
                return self.reply_to(self.seen.said.questions[deciding])
            call.waits[deciding] = False
        call.has_slot = False
        if call.needs_the_inbox and call.request.task_id == self.seen.redoing:
            self.seen.redoing = None
        return self.send(ev.CallWaiting(tuple(call.waits), any(call.waits.values())), call.request)

    def abandon(self, call, question_id):
        del call.waits[question_id]
        call.has_slot = True
        self.send(ev.CallContinued(question_id, answered=False), call.request)

    def talk(self, request):
        """Do as a session does between two steps."""
        if self.rng.random() < 0.3:
            for_task = self.rng.choice([None, request.task_id])
            self.send(ev.GuidanceGiven(f"[{request.id} to {for_task}]", for_task), request)
        elif self.rng.random() < 0.5:
            self.send(ev.StepSaved("a step"), request)
        elif given := self.state.guidance_for(request.task_id, request.guidance_read):
            self.seen.said.show(request, prompts.guidance(Window(request.member), given))
            self.send(ev.GuidanceRead(len(self.state.guidance)), request)

    def pay(self, request):
        self.seen.calls += 1
        self.send(ev.UsageReported(Usage(3, 2, 0, 1, 0.5)), request)
        for remark in self.room():
            self.send(remark)

    def note_cut(self, call):
        self.seen.said.note_cut(call)
        self.interrupted.add(call.request.task_id)

    # The judges

    def check_start(self, request):
        seen, config = self.seen, self.case.config
        assert not self.aborted, "a call starts after the stop"
        seen.said.check_start(request)
        if request.member.id != ev.ENGINE:
            paid = [other for other in self.in_flight if other.member.id != ev.ENGINE]
            self.check_has_room(request)
            assert seen.calls + len(paid) < (self.max_calls or 10**9), "the budget is passed"
        if request.task is None:
            assert not self.in_flight, "the run is steered while tasks are under way"
            if request.purpose is Purpose.FINAL_CHECKS:
                assert seen.all_done
                assert not config.synthesize or seen.output in seen.at("done")
            if request.purpose is Purpose.PLAN and seen.plans and not seen.lacks_plan:
                assert seen.replans < config.max_replans
            return
        assert not seen.lacks_plan, "work goes on before the follow-up has its plan"
        seen.unheard &= request.member.id in ("lead", ev.ENGINE) or request.task_id in seen.outputs
        id_ = request.task.id
        assert all(other.task is not request.task for other in self.in_flight), (
            "a task is held twice"
        )
        assert request.purpose is seen.stage[id_], (
            "a task goes on without its approval or its checks"
        )
        seen.evidence.check_start(request)
        if request.purpose is Purpose.WORK:
            assert id_ not in seen.blocked, "a blocked task is tried again"
            assert request.attempt == seen.attempts[id_] + (id_ not in seen.redone)
            # The lead's replies that are of no use have three tries of their own.
            apart = seen.unusable[id_] if id_ in seen.outputs else 0
            assert apart < 3, "the lead passes its tries"
            assert request.attempt - apart <= config.max_rounds, "a task passes max_rounds"
            assert id_ not in seen.outputs or id_ == seen.output or request.repeat, "a stale output"
            assert request.member.id in self.able(id_), "a task goes to a worker who cannot write"
            assert seen.needs[id_] <= seen.at("done"), "a task starts before its dependencies"
        elif request.purpose is Purpose.REVIEW and id_ not in seen.redone:
            working = any(other.member.role is TeamRole.WORKER for other in self.running)
            assert config.schedule == "pipelined" or not working, "a review starts during work"
        elif request.purpose is Purpose.LAND:
            began = request.id in self.state.interrupted_calls
            assert began or seen.evidence.may_land(id_), "work lands below the required grade"
            assert all(other.purpose is not Purpose.LAND for other in self.in_flight), (
                "two land at once"
            )
            if seen.redoing not in (None, id_):
                stuck = self.state.board.tasks[seen.redoing].error
                assert stuck or (self.case.max_calls and not self.in_flight), (
                    "work lands past a redo"
                )
                seen.redoing = None

    def check_has_room(self, request):
        held = sum(other.member.id == request.member.id for other in self.running)
        assert held < request.member.concurrency, "a concurrency limit is passed"

    def able(self, id_):
        if assignee := self.seen.assignee[id_]:
            return {assignee}
        workers = [member for member in self.case.members if member.role is TeamRole.WORKER]
        writers = {
            member.id for member in workers if member.writes and self.case.verification.isolated
        }
        return writers or {member.id for member in workers}

    def check_nobody_idles(self):
        """When pipelined, a fresh task that is ready never waits beside a free worker."""
        case, seen = self.case, self.seen
        if case.config.schedule != "pipelined" or case.max_calls or self.aborted:
            return
        if seen.lacks_plan or self.state.proposal or None in self.state.parked:
            return
        if any(request.task is None for request in self.in_flight):
            return
        load = Counter(request.member.id for request in self.running)
        workers = [member for member in case.members if member.role is TeamRole.WORKER]
        # A call that gives up on its question takes its slot back, even beyond the limit.
        if any(load[member.id] > member.concurrency for member in workers):
            return
        free = {member.id for member in workers if load[member.id] < member.concurrency}
        held, done = {request.task.id for request in self.in_flight}, seen.at("done")
        held |= self.interrupted | seen.outputs
        for id_, needs in seen.needs.items():
            if not seen.attempts[id_] and id_ not in held and needs <= done:
                assert not free & self.able(id_), "a ready task waits beside a free worker"

    def check_the_end(self):
        case, seen, result = self.case, self.seen, result_of(self.state)
        assert not self.in_flight, "the run ends with a call in flight"
        lists = (
            result.done_tasks,
            result.rejected_tasks,
            result.unfinished_tasks,
            result.replaced_tasks,
        )
        tasks = [task for each in lists for task in each]
        done = seen.at("done")
        listed = (seen.needs.keys() - seen.outputs) | ({seen.output} - {None} - done)
        assert sorted(task.id for task in tasks) == sorted(listed), "a task is lost"
        assert {t.id for t in result.done_tasks} == done - seen.outputs, "done without its approval"
        shown = [seen.output] if seen.output in done else seen.parts
        results = (f"this is the result of {id_}" for id_ in shown)
        assert result.output == "\n\n".join(results), "a result is dropped"
        assert (self.state.landed, result.changed_files) == (
            seen.landed,
            sorted(seen.landed),
        )
        assert {t.id for t in result.replaced_tasks} == seen.replaced
        for task in tasks:
            assert task.status is not TaskStatus.IN_PROGRESS
            assert task.attempts == len(task.history) == seen.attempts[task.id]
            assert sorted(task.blocked_by) == sorted(seen.blockers_of(task.id)), "a wrong blocker"
        whole_passed = seen.final_passed and not seen.lacks_plan
        unlanded = seen.at(Purpose.LAND)
        counted = (done - seen.outputs) | ({seen.output} & done)
        seen.evidence.check_the_end(result, tasks, counted, unlanded, whole_passed=whole_passed)
        if result.stop_reason in ("blocked", "max_rounds"):
            assert (result.stop_reason == "blocked") == bool(seen.blocked - seen.replaced)
        assert result.usage.calls == seen.calls
        seen.said.check_the_end(result)
        if result.success:
            assert not seen.lacks_plan, "done, with no plan for the follow-up"
            assert not seen.unheard, "done, and nobody acted on the follow-up"
            assert seen.all_done
            assert seen.output in done or not case.config.synthesize
            assert seen.final_passed or not case.verification.final_checks
        if result.stop_reason == "max_rounds":
            apart = Counter({seen.output: seen.unusable[seen.output]})
            used = {task.attempts - apart[task.id] for task in result.rejected_tasks}
            assert used == {case.config.max_rounds}
            assert not any(seen.needs[t.id] <= seen.at("done") for t in result.unfinished_tasks)
        may_not_land = self.aborted or seen.lacks_plan or result.stop_reason == "plan_refused"
        due = any(map(seen.evidence.may_land, unlanded))
        assert may_not_land or not due, "approved work is left unlanded"
        assert result.stop_reason != "budget" or case.max_calls
        if not (case.trouble or self.aborted or case.max_calls):
            finished = result.stop_reason in ("done", "low_assurance")
            assert finished, "a run with nothing in its way fails"

        return result

    def check_the_journal(self):
        self.check_the_ids()
        assert [event.seq for event in self.events] == list(range(1, len(self.events) + 1))
        folded = RunState.fold(ev.parse_event(event.to_json()) for event in self.events)
        assert picture(folded) == picture(self.state), "folding the events gives another state"

    def check_the_ids(self):
        attempts = {(t.id, a.id) for t in self.state.board.tasks.values() for a in t.history}
        begun, in_flight = set(), {}
        for event in self.events:
            if isinstance(event, ev.CallCut):
                begun.remove(event.call)
            elif type(event) in BEGINNINGS:
                assert event.call not in begun, "two calls have one id"
                begun.add(event.call)
                in_flight[event.task_id] = event.call, event.attempt_id
            elif event.call and not isinstance(event, ev.QuestionAnswered):
                assert in_flight[event.task_id] == (event.call, event.attempt_id)
            if isinstance(event, ev.TaskSubmitted | ev.TaskApproved | ev.TaskRejected):
                assert (event.task_id, event.attempt_id) in attempts


def picture(value):
    """Everything that a state holds, less the stale tickets that its queues have yet to shed."""
    if isinstance(value, dict):
        return [(key, picture(item)) for key, item in value.items()]
    if isinstance(value, list):
        return list(map(picture, value))
    if isinstance(value, CallInFlight):
        return replace(value, pool=None)
    if hasattr(value, "__dict__") and type(value).__module__.startswith("teamrunner"):
        hidden = ("_open", "_reserved", "_takers")
        return picture({key: item for key, item in vars(value).items() if key not in hidden})
    return value
