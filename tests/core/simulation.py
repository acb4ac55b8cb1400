"""Drives the scheduler with no I/O, and judges it from outside, by its commands alone."""

import json
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from hypothesis import strategies as st

from teamrunner import TaskStatus, TeamConfig, TeamRole, Usage
from teamrunner.core import commands as cmd
from teamrunner.core import events as ev
from teamrunner.core.commands import Purpose
from teamrunner.core.plans import read_tasks
from teamrunner.core.result import result_of
from teamrunner.core.roster import Seat
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.start import first_plan
from teamrunner.core.state import RunState

MAX_STEPS = 5_000


@dataclass
class Case:
    config: TeamConfig
    seats: tuple
    plan: list
    ready_plan: bool
    trouble: float  # how often a call goes wrong
    meddling: float  # how often something happens from outside
    max_calls: int | None
    seed: int


@st.composite
def cases(draw):
    def crew(role, least):
        return [
            Seat(f"{role}-{n}", role, draw(st.integers(1, 3)), own_workspace=draw(st.booleans()))
            for n in range(draw(st.integers(least, 3)))
        ]

    workers, reviewers = crew(TeamRole.WORKER, 1), crew(TeamRole.REVIEWER, 0)
    seed = draw(st.integers(0, 2**32))
    rng = Random(seed)
    density = draw(st.sampled_from([0, 0.2, 0.7]))
    plan = [
        {
            "id": f"t{n}",
            "description": f"do {n}",
            "depends_on": [f"t{m}" for m in range(n) if rng.random() < density],
            "assignee": rng.choice(workers).id if rng.random() < 0.2 else None,
        }
        for n in range(draw(st.integers(1, 12)))
    ]
    rng.shuffle(plan)
    config = TeamConfig(
        max_rounds=draw(st.integers(1, 4)),
        max_tasks=16,
        schedule=draw(st.sampled_from(["rounds", "pipelined"])),
        synthesize=draw(st.booleans()),
    )
    return Case(
        config,
        (Seat("lead", TeamRole.LEAD), *workers, *reviewers),
        plan,
        ready_plan=draw(st.booleans()),
        trouble=draw(st.sampled_from([0, 0.1, 0.4, 0.8])),
        meddling=draw(st.sampled_from([0, 0, 0.05])),
        max_calls=draw(st.none() | st.integers(1, 40)) if draw(st.booleans()) else None,
        seed=seed,
    )


@dataclass
class Witness:
    """What the members saw and said, kept apart from the scheduler's own books."""

    needs: dict = field(default_factory=dict)
    assignee: dict = field(default_factory=dict)
    attempts: Counter = field(default_factory=Counter)
    submitted: set = field(default_factory=set)
    approved: set = field(default_factory=set)
    calls: int = 0

    def learn(self, plan):
        for task in plan:
            self.needs[task["id"]] = task["depends_on"]
            self.assignee[task["id"]] = task["assignee"]


class Simulation:
    def __init__(self, case):
        self.case = case
        self.rng = Random(case.seed)
        self.seen = Witness()
        self.flying = []
        self.events = []
        self.aborted = False
        self.reviewed = any(seat.role is TeamRole.REVIEWER for seat in case.seats)

    def run(self):
        case = self.case
        started = ev.RunStarted("goal", "team", case.config, case.seats, (), None, {}, run_id="r")
        self.scheduler = Scheduler(RunState(started, ()))
        self.state = self.scheduler.state
        if case.ready_plan:
            self.seen.learn(case.plan)
        plan = first_plan(started, case.plan if case.ready_plan else None)
        self.take(self.scheduler.start(plan, self.room(), 0))
        for _ in range(MAX_STEPS):
            if self.state.ended:
                return self.check_the_end()
            assert self.flying, "the run is stuck: nothing is in flight, and it has not ended"
            self.check_nobody_idles()
            self.meddle() if self.rng.random() < case.meddling else self.land()
        raise AssertionError("the run does not end")

    def send(self, signal):
        self.take(self.scheduler.step(signal, len(self.events)))

    def take(self, step):
        events, commands = step
        self.events += events
        for command in commands:
            if isinstance(command, cmd.Abort):
                self.aborted = True
            else:
                self.check_ask(command)
                self.flying.append(command)

    def room(self):
        limit = self.case.max_calls
        return [] if limit is None else [ev.RoomReported(None, None, limit - self.seen.calls)]

    def meddle(self):
        rules = self.state.plan_rules
        if self.rng.random() < 0.3:
            self.send(cmd.Stop("cancelled"))
        elif self.state.planned and len(rules.posted) < rules.max_tasks:
            needs = [self.rng.choice(list(self.seen.needs))]
            id_ = f"posted-{len(self.seen.needs)}"
            plan = [{"id": id_, "description": "more", "depends_on": needs, "assignee": None}]
            self.seen.learn(plan)
            self.send(cmd.Posted(read_tasks(plan, rules)[0]))

    def land(self):
        ask = self.flying.pop(self.rng.randrange(len(self.flying)))
        if self.aborted and self.rng.random() < 0.8:
            return self.send(cmd.Cut(ask))
        self.seen.calls += 1
        self.send(cmd.Reported(ask, ev.UsageReported(Usage(3, 2, 0, 1, 0.5))))
        for remark in self.room():
            self.send(cmd.Remarked(remark))
        return self.send(self.outcome(ask))

    def outcome(self, ask):
        rng, seen = self.rng, self.seen
        troubled = rng.random() < self.case.trouble
        if ask.purpose is Purpose.WORK:
            seen.attempts[ask.task.id] += 1
        if troubled and (ask.purpose is not Purpose.REVIEW or rng.random() < 0.5):
            junk = [None, " "] if ask.purpose in (Purpose.WORK, Purpose.OUTPUT) else ["{}", "Hm."]
            return rng.choice([cmd.Failed(ask, "boom"), cmd.Answered(ask, rng.choice(junk))])
        if ask.purpose is Purpose.PLAN:
            seen.learn(self.case.plan)
            return cmd.Answered(ask, json.dumps({"tasks": self.case.plan}))
        if ask.purpose is Purpose.WORK:
            (seen.submitted if self.reviewed else seen.approved).add(ask.task.id)
        elif ask.purpose is Purpose.REVIEW:
            seen.submitted.remove(ask.task.id)
            if troubled:
                return cmd.Answered(ask, "REJECTED: no")
            seen.approved.add(ask.task.id)
        return cmd.Answered(ask, "APPROVED")

    def check_ask(self, ask):
        seen, config = self.seen, self.case.config
        assert not self.aborted, "a call starts after the run was stopped"
        held = [other for other in self.flying if other.seat is ask.seat]
        assert len(held) < ask.seat.concurrency, "a concurrency limit is passed"
        if self.case.max_calls:
            assert seen.calls + len(self.flying) < self.case.max_calls, "the budget is passed"
        if ask.task is None:
            assert ask.purpose is Purpose.PLAN or seen.approved == set(seen.needs)
            return
        id_ = ask.task.id
        assert all(other.task is not ask.task for other in self.flying), "a task is held twice"
        assert id_ not in seen.approved, "a done task is taken again"
        if ask.purpose is Purpose.WORK:
            assert id_ not in seen.submitted, "a task in review is worked on"
            assert ask.attempt == seen.attempts[id_] + 1
            assert ask.attempt <= config.max_rounds, "a task passes max_rounds"
            assert seen.approved.issuperset(seen.needs[id_]), (
                "a task starts before its dependencies"
            )
            assert seen.assignee[id_] in (None, ask.seat.id), "a task goes past its assignee"
        else:
            assert id_ in seen.submitted, "a task with no result is reviewed"
            working = any(other.purpose is Purpose.WORK for other in self.flying)
            assert config.schedule == "pipelined" or not working, "a review starts during work"

    def check_nobody_idles(self):
        """When pipelined, a fresh task that is ready never waits beside a free worker."""
        case, seen = self.case, self.seen
        if case.config.schedule != "pipelined" or case.max_calls or self.aborted:
            return
        if any(ask.task is None for ask in self.flying):
            return
        load = Counter(ask.seat.id for ask in self.flying)
        free = {
            s.id for s in case.seats if s.role is TeamRole.WORKER and load[s.id] < s.concurrency
        }
        held = {ask.task.id for ask in self.flying}
        for id_, needs in seen.needs.items():
            if not seen.attempts[id_] and id_ not in held and seen.approved.issuperset(needs):
                takers = free & {seen.assignee[id_]} if seen.assignee[id_] else free
                assert not takers, "a ready task waits beside a free worker"

    def check_the_end(self):
        seen, result = self.seen, result_of(self.state)
        assert not self.flying, "the run ends with a call in flight"
        tasks = [*result.done_tasks, *result.rejected_tasks, *result.unfinished_tasks]
        assert sorted(task.id for task in tasks) == sorted(seen.needs), "a task is lost"
        assert {t.id for t in result.done_tasks} == seen.approved, "done without its approval"
        for task in tasks:
            assert task.status is not TaskStatus.IN_PROGRESS
            assert task.attempts == len(task.history) == seen.attempts[task.id]
        assert result.usage.calls == seen.calls
        assert not result.success or seen.approved == set(seen.needs)
        if result.stop_reason == "max_rounds":
            assert result.rejected_tasks
            assert all(t.attempts == self.case.config.max_rounds for t in result.rejected_tasks)
            assert not any(seen.approved.issuperset(t.depends_on) for t in result.unfinished_tasks)
        assert result.stop_reason != "budget" or self.case.max_calls
        if not (self.case.trouble or self.aborted or self.case.max_calls):
            assert result.success, "a run with nothing in its way fails"

        assert [event.seq for event in self.events] == list(range(1, len(self.events) + 1))
        folded = RunState.fold(ev.parse_event(event.to_json()) for event in self.events)
        assert picture(folded) == picture(self.state), "folding the events gives another state"
        return result


def picture(value):
    """Everything that a state holds, less the stale tickets that its queues have yet to shed."""
    if isinstance(value, dict):
        return [(key, picture(item)) for key, item in value.items()]
    if isinstance(value, list):
        return list(map(picture, value))
    if hasattr(value, "__dict__") and type(value).__module__.startswith("teamrunner"):
        hidden = ("_open", "_reserved", "_takers")
        return picture({key: item for key, item in vars(value).items() if key not in hidden})
    return value
