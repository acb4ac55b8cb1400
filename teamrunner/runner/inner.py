"""A team that works for another caller: as a member of a team, or behind a tool."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import astuple, replace
from typing import TYPE_CHECKING

from teamrunner.calls.call import CURRENT, Call
from teamrunner.calls.executor import BuiltinExecutor, Opened, Resources
from teamrunner.core.budget import Amount, Budget
from teamrunner.core.errors import (
    BudgetExhausted,
    FatalError,
    TeamConfigError,
    TeamRunnerError,
    describe,
)
from teamrunner.core.events import Event, RunStarted, ToolCalled, ToolReturned
from teamrunner.core.result import TeamRunResult
from teamrunner.core.roster import MemberInfo, TeamRole
from teamrunner.core.start import first_plan
from teamrunner.core.text import clean, quote
from teamrunner.runner.answer import answer_of, shortfall_of
from teamrunner.runner.request import RunOptions, RunRequest
from teamrunner.runner.run import TeamRun

if TYPE_CHECKING:
    from teamrunner.runner.runner import TeamRunner

MAX_TEAMS_DEEP = 8
_DEPTH = ContextVar("teamrunner.depth", default=0)
_WHOLE_GOAL = "Do all that the goal asks."
# Stands in for the spending of a run that could not afford its first call.
_A_SMALL_CALL = Amount(tokens=2_000, usd=0.005, calls=1)


class InnerTeam(BuiltinExecutor):
    """A runner and the options for each of its runs. As an executor it gives only finished work."""

    def __init__(self, runner: "TeamRunner", options: RunOptions) -> None:
        self._runner = runner
        self._options = options
        # With an isolation of its own, its work lands where that says.
        self.workspace = None if runner._setup.isolation else runner._setup.workspace
        self._own_workspace = self.workspace is not None

    def checked(self) -> RunRequest:
        """Raise `TeamConfigError` or `PlanError` if no goal could be run."""
        request = self._runner._request("", self._options)
        if request.tasks is not None:
            team = request.team
            seats = tuple(MemberInfo(m.id, m.role, 1, "", None) for m in team.members.values())
            first_plan(RunStarted("", team.name, team.config, seats, (), None, {}), request.tasks)
        return request

    def runners(self) -> Iterator["TeamRunner"]:
        """Yield its runner, and those of the teams that are its members at any depth."""
        yield self._runner
        for binding in self._runner._bindings.values():
            if isinstance(binding, InnerTeam):
                yield from binding.runners()

    async def answer(self, goal: str) -> str:
        """Run the goal, and put the result into words whether it is finished or not."""
        with _one_deeper():
            async with TeamRun(self._request(goal, CURRENT.get()), streamed=False)._open() as run:
                await run._over.wait()
        return self._words(run.result)

    async def _open(self, resources: Resources) -> Opened:
        # Its mistakes are found before the outer run pays for anything, and its clients stay warm.
        try:
            opened = {
                member.id: await binding._open(resources)
                for member, binding in self.checked().members
                if isinstance(binding, BuiltinExecutor)
            }
        except TeamConfigError as error:
            raise TeamConfigError(f"{self._name}: {error}") from error
        workers = [opened.get(w.id) for w in self._runner.team.members_by_role(TeamRole.WORKER)]
        return Opened(
            self._finish,
            tuple(dict.fromkeys(tool for each in workers if each for tool in each.tools)),
            tuple(model for each in opened.values() for model in each.models),
            reserves=all(each and each.reserves for each in workers),
        )

    async def _finish(self, prompt: str) -> str:
        call = CURRENT.get()
        try:
            # A prompt holds a goal and more, so the limit on goals does not apply to it.
            request = self._request(prompt, call)
            if call and call._host.journaled and request.setup.store:
                request = replace(request, run_id=_run_id(call, prompt))
            with _one_deeper():
                async with TeamRun(request, streamed=True)._open() as run:
                    async for event in run:
                        self._pass_on(event, call)
        except TeamConfigError as error:
            raise FatalError(f"{self._name}: {error}") from error
        result = run.result
        if call and not run._driver:
            # The result was stored, and the outer run has heard what it cost.
            call.report_usage(cost_usd=0)
        if result.success:
            return self._words(result)
        cause = run._driver and run._driver.cause
        if result.stop_reason == "error" and isinstance(cause, FatalError):
            raise FatalError(f"{self._name}: {result.error or describe(cause)}") from cause
        own = request.budget or request.setup.budget
        if result.stop_reason == "budget" and call and _outer_is_tighter(call, own, result):
            raise BudgetExhausted(f"the budget has no room for {self._name} to finish")
        raise TeamRunnerError(shortfall_of(result))

    @property
    def _name(self) -> str:
        return f"the inner team {quote(self._runner.team.name)}"

    def _request(self, goal: str, call: Call | None) -> RunRequest:
        options = self._options.copy()
        if call:
            options.setdefault("context", call.context)
        if options.get("tasks") is None and not self._runner.team.members_by_role(TeamRole.LEAD):
            options["tasks"] = [_WHOLE_GOAL]
        request = self._runner._request(clean(goal), options)
        folders = (getattr(binding, "workspace", None) for _, binding in request.members)
        if call and not (request.setup.workspace or any(folders)):
            # Or its commands and checks would run in the user's checkout, not the task's worktree.
            return replace(request, setup=replace(request.setup, workspace=call.workspace))
        return request

    def _words(self, result: TeamRunResult) -> str:
        return answer_of(result, typed=self._options.get("output_type") is not None)

    def _pass_on(self, event: Event, call: Call | None) -> None:
        """Show the outer reviewer which tools the inner workers really called."""
        if call and isinstance(event, ToolCalled | ToolReturned):
            member = self._runner.team.members.get(event.member_id)
            if member and member.role is TeamRole.WORKER:
                id_ = f"{event.task_id}/{event.call_id}"
                call._host.report(replace(event, call_id=id_, task_id=None))


@contextmanager
def _one_deeper() -> Iterator[None]:
    if (depth := _DEPTH.get()) >= MAX_TEAMS_DEEP:
        raise TeamConfigError(
            f"teams are nested more than {MAX_TEAMS_DEEP} deep; see whether one calls itself"
        )
    token = _DEPTH.set(depth + 1)
    try:
        yield
    finally:
        _DEPTH.reset(token)


def _run_id(call: Call, prompt: str) -> str:
    """Name the inner run so that a resumed outer run goes on with it, and a retry does not."""
    digest = hashlib.sha256(ascii((call.key, call._host.began, call.member_id, prompt)).encode())
    return f"{call.run_id[:100]}.{digest.hexdigest()[:16]}"


def _outer_is_tighter(call: Call, own: Budget | None, result: TeamRunResult) -> bool:
    """Say which of two budgets stopped a run: the one with less room for more of the same."""
    if (ledger := call._host.ledger) is None:
        return False
    spent = Amount.of(result.usage)
    own_room = Amount.allowed_by(own) - spent
    more = spent if spent.calls else _A_SMALL_CALL
    return _times(more, ledger.room - call._host.kept()) <= _times(more, own_room)


def _times(amount: Amount, room: Amount) -> float:
    return min(
        0 if left <= 0 else left / each if each else math.inf
        for each, left in zip(astuple(amount), astuple(room), strict=True)
    )
