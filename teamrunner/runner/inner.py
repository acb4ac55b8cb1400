"""A team that works for another caller: as a member of a team, or as a tool for any agent."""

import hashlib
import json
import re
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Annotated, Any, cast

from pydantic import Field

from teamrunner.calls.call import CURRENT, ActiveCall, in_tool_call, tool_key
from teamrunner.calls.executor import BuiltinExecutor, Opened, Resources
from teamrunner.core.budget import A_SMALL_CALL, Amount, Budget
from teamrunner.core.content import Attachment
from teamrunner.core.errors import (
    BudgetExhausted,
    FatalError,
    PlanError,
    TaskBlocked,
    TeamConfigError,
    TeamRunnerError,
    describe,
)
from teamrunner.core.events import Event, RunStarted, StopReason, ToolCalled, ToolReturned
from teamrunner.core.limits import MAX_GOAL_CHARS, checked_text
from teamrunner.core.questions import Question
from teamrunner.core.result import TeamRunResult
from teamrunner.core.roster import MemberInfo, TeamRole
from teamrunner.core.start import check_require, first_plan
from teamrunner.core.tasks import TeamTask
from teamrunner.core.team import AgentTeam
from teamrunner.core.text import clean, cut, fence, quote
from teamrunner.runner.opening import verification_of
from teamrunner.runner.relay import Relay, with_guidance
from teamrunner.runner.run import Run, TeamRun
from teamrunner.runner.setup import (
    RunnerSetup,
    RunOptions,
    RunRequest,
    ToolOptions,
    check_option_names,
    checked_request,
    refuse_unanswerable,
)
from teamrunner.store.protocol import Store, UnknownRunError

TeamTool = Callable[[str], Coroutine[Any, Any, str]]

MAX_TEAMS_DEEP = 8
_DEPTH = ContextVar("teamrunner.depth", default=0)
_WHOLE_GOAL = "Do all that the goal asks."
_MAX_TOOL_DESCRIPTION_CHARS = 10_000
# Some providers refuse a description of over 1,024 characters.
_MAX_SKILLS_CHARS = 500
GOAL_DESCRIPTION = (
    "What the team should achieve, with all that it needs to know: it sees nothing else."
)
# The attribute in which a function from `as_tool` holds itself and its team.
_TEAM_MARK = "__teamrunner_team__"
UNFINISHED = "The team did not finish"
_CANNOT_ANSWER = (
    "You cannot answer through this tool, and another call would start from the beginning. Tell "
    "the user: if the team has a store, they can answer there and resume the run {}."
)
_MAX_TASKS_LISTED = 20
_MAX_REASON_CHARS = 500
_REASONS: dict[StopReason, str] = {
    "waiting": "it needs a person's answer",
    "max_rounds": "a task used up its attempts",
    "blocked": "a worker says that its task cannot be done",
    "checks_failed": "the final checks failed",
    "low_assurance": "its work has less evidence than is required",
    "plan_refused": "its plan was refused",
    "budget": "its budget ran out",
    "timeout": "its time ran out",
    "cancelled": "it was cancelled",
    "error": "it met an error",
}


class InnerTeam(BuiltinExecutor):
    """A runner's set-up and its runs' options. As an executor it gives only finished work."""

    def __init__(self, setup: RunnerSetup, options: RunOptions) -> None:
        self.setup = setup
        self._options = options
        self._name = f"the inner team {quote(setup.team.name)}"
        # With an isolation of its own, its work lands where that says.
        self.workspace = None if setup.isolation else setup.workspace

    def checked(self) -> RunRequest:
        """Raise `TeamConfigError` or `PlanError` if no goal could be run."""
        request = checked_request(self.setup, "", self._options)
        team = request.team
        # Whether a worker can run a lead's check is known only once it is opened.
        members = tuple(MemberInfo(m.id, m.role, runs_commands=True) for m in team.members.values())
        started = RunStarted("", team.name, team.config, members, (), request.output_schema, {})
        if request.tasks is not None:
            started.plan = first_plan(started, request.tasks)
        elif not team.members_by_role(TeamRole.LEAD):
            started.plan = first_plan(started, [_WHOLE_GOAL])
        if team.config.require:
            started.verification = verification_of(request)
            check_require(started)
        return request

    def request(self, goal: str, call: ActiveCall | None) -> RunRequest:
        options = self._options.copy()
        if call:
            options.setdefault("context", call.context)
        if options.get("tasks") is None and not self.setup.team.members_by_role(TeamRole.LEAD):
            options["tasks"] = [_WHOLE_GOAL]
        request = checked_request(self.setup, clean(goal), options)
        folders = (getattr(binding, "workspace", None) for _, binding in request.members)
        if call and not (self.setup.workspace or any(folders)):
            # Or its commands and checks would run in the user's checkout, not the task's worktree.
            return replace(request, setup=replace(self.setup, workspace=call.workspace))
        return request

    async def answer(self, goal: str) -> str:
        """Run the goal, and put the result into words whether it is finished or not."""
        call = CURRENT.get()
        with _one_deeper():
            if not (call and call.messenger):
                refuse_unanswerable(request := self.request(goal, call))
                return self._words(await Run(request).to_the_end())
            request = self.request(await with_guidance(goal, call), call)
            place = _place_of_tool_call(call, request, goal)
            if call.journal and (store := self.setup.store):
                request = _named(request, call, _run_id(call, place))
                # Its goal had only the guidance that there was when it began.
                with suppress(UnknownRunError):
                    request = replace(request, goal=(await store.info(request.run_id)).goal)
            # While this team works, the call does not count as waiting for another's question.
            with in_tool_call(place):
                await (relay := Relay(request, call)).to_the_end(lambda event: None)
            return self._words(TeamRun(relay.run).result)

    async def open(self, resources: Resources) -> Opened:
        # Its mistakes are found before the outer run pays for anything, and its clients stay warm.
        try:
            opened = {
                member.id: await binding.open(resources)
                for member, binding in self.checked().members
                if isinstance(binding, BuiltinExecutor)
            }
        except TeamConfigError as error:
            raise TeamConfigError(f"{self._name}: {error}") from error
        workers = [opened.get(w.id) for w in self.setup.team.members_by_role(TeamRole.WORKER)]

        def check_attachment(attachment: Attachment) -> None:
            for each in opened.values():
                each.check_attachment(attachment)

        return Opened(
            self._finish,
            tuple(dict.fromkeys(tool for each in workers if each for tool in each.tools)),
            tuple(model for each in opened.values() for model in each.models),
            reserves=all(each and each.reserves for each in workers),
            check_attachment=check_attachment,
        )

    async def _finish(self, prompt: str) -> str:
        call = CURRENT.get()
        try:
            if call and call.was_interrupted and self.setup.store:
                prompt = await _first_prompt(self.setup.store, call) or prompt
            # A prompt holds a goal and more, so the limit on goals does not apply to it.
            request = self.request(prompt, call)
            if call and not request.attachments:
                request = replace(request, attachments=call.attachments)
            if call and call.journal and self.setup.store:
                request = _named(request, call, _run_id(call, prompt))
            with _one_deeper():
                if call:
                    await (relay := Relay(request, call)).to_the_end(partial(self._pass_on, call))
                    relay.report_guidance_read()
                    run = relay.run
                else:
                    await (run := Run(request)).to_the_end()
        except TeamConfigError as error:
            raise FatalError(f"{self._name}: {error}") from error
        result = TeamRun(run).result
        if call and run.driver is None:
            # The result was stored, and the outer run has heard what it cost.
            call.report_usage(cost_usd=0)
        if result.success:
            return self._words(result)
        if result.stop_reason == "blocked":
            raise TaskBlocked(result.error or "")
        cause = run.driver and run.driver.cause
        if result.stop_reason == "error" and isinstance(cause, FatalError):
            raise FatalError(f"{self._name}: {result.error or describe(cause)}") from cause
        own = request.budget or self.setup.budget
        if result.stop_reason == "budget" and call and _outer_is_tighter(call, own, result):
            raise BudgetExhausted(f"the budget has no room for {self._name} to finish")
        raise TeamRunnerError(shortfall_of(result))

    def _words(self, result: TeamRunResult) -> str:
        return answer_of(result, typed=self._options.get("output_type") is not None)

    def _pass_on(self, call: ActiveCall, event: Event) -> None:
        """Show the outer reviewer which tools the inner workers really called."""
        if isinstance(event, ToolCalled | ToolReturned):
            member = self.setup.team.members.get(event.member_id)
            if member and member.role is TeamRole.WORKER:
                call.report(replace(event, call_id=f"{event.task_id}/{event.call_id}"))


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


def _run_id(call: ActiveCall, prompt: str) -> str:
    """Name the inner run so that a resumed outer run resumes it, and a retry does not."""
    digest = hashlib.sha256(ascii((call.key, call.began, call.member_id, prompt)).encode())
    return f"{call.run_id[:100]}.{digest.hexdigest()[:16]}"


def _named(request: RunRequest, call: ActiveCall, run_id: str) -> RunRequest:
    return replace(request, run_id=run_id, outer=(call.run_id, call.began))


def _place_of_tool_call(call: ActiveCall, request: RunRequest, goal: str) -> str:
    """Tell this call of a team from all others in the run's call, the same way after a stop."""
    places = (ascii((tool_key(), request.team.name, goal, number)) for number in count())
    call.tool_calls.add(place := next(each for each in places if each not in call.tool_calls))
    return place


async def _first_prompt(store: Store, call: ActiveCall) -> str | None:
    """Return the prompt that the call's inner run began with, which may be worded anew by now."""
    runs = (run for run in await store.runs() if run.run_id.startswith(call.run_id[:100]))
    return next((run.goal for run in runs if run.run_id == _run_id(call, run.goal)), None)


def _outer_is_tighter(call: ActiveCall, own: Budget | None, result: TeamRunResult) -> bool:
    """Say which of two budgets stopped a run: the one with less room for more of the same."""
    if (ledger := call.ledger) is None:
        return False
    spent = Amount.of(result.usage)
    own_room = Amount.allowed_by(own) - spent
    more = spent if spent.calls else A_SMALL_CALL
    return more.fits_in(ledger.room - call.kept()) <= more.fits_in(own_room)


# A team as a tool


def tool_of(
    setup: RunnerSetup, name: str | None, description: str | None, options: ToolOptions
) -> TeamTool:
    from teamrunner.tools.tool import MAX_NAME_CHARS, check_name

    if "run_id" in options:
        raise TeamConfigError(
            "as_tool takes no run_id, since each call of the tool is a run of its own; "
            "to find those runs in a store, give them metadata="
        )
    check_option_names(options, ToolOptions.__optional_keys__)
    inner = InnerTeam(setup, cast(RunOptions, dict(options)))
    inner.checked()
    name = _name_for(setup.team)[:MAX_NAME_CHARS] if name is None else name
    check_name(name)
    if description is None:
        description = description_of(setup.team)

    async def ask_team(goal: Annotated[str, Field(description=GOAL_DESCRIPTION)]) -> str:
        # Some frameworks end their whole run at a tool's exception, where a model could continue.
        try:
            checked_text("the goal", goal, MAX_GOAL_CHARS)
        except TeamConfigError as error:
            return f"{UNFINISHED} (error): it did not start, because {error}."
        try:
            return await inner.answer(goal)
        except (PlanError, FatalError) as error:
            return f"{UNFINISHED} (error): it got no plan.\n\n{fence('error', describe(error))}"

    ask_team.__name__ = ask_team.__qualname__ = name
    ask_team.__doc__ = checked_text(
        "the tool's description", description, _MAX_TOOL_DESCRIPTION_CHARS
    )
    setattr(ask_team, _TEAM_MARK, (ask_team, inner))
    return ask_team


def team_behind(tool: object) -> InnerTeam | None:
    """Return the team of a function from `tool_of`. A wrapper copies the mark, but has none."""
    match getattr(tool, _TEAM_MARK, None):
        case (marked, InnerTeam() as team) if marked is tool:
            return team
    return None


def _name_for(team: AgentTeam) -> str:
    words = re.findall("[a-z0-9]+", team.name.lower())
    return "_".join(["ask", *words, *([] if "team" in words else ["team"])])


def description_of(team: AgentTeam) -> str:
    workers = team.members_by_role(TeamRole.WORKER)
    skills = "; ".join(dict.fromkeys(w.description for w in workers if w.description))
    text = f"Give a goal to {quote(team.name)}, a team of agents, and get its work back."
    return (
        f"{text} Its workers: {' '.join(cut(skills, _MAX_SKILLS_CHARS).split())}"
        if skills
        else text
    )


# A result as the one text that a calling model or team gets


def answer_of(result: TeamRunResult, *, typed: bool = False) -> str:
    """Return the output, after an account of what is missing if the run did not finish.

    Nothing is added to a finished output that is `typed`, since it must stay JSON.
    """
    if result.success:
        parts = [result.output]
    else:
        parts = [shortfall_of(result)]
        if result.output:
            parts += ["This is only what it had so far:", fence("partial-output", result.output)]
    if result.branch and result.done_tasks and not (typed and result.success):
        parts.append(f"The done work is on the git branch {result.branch}.")
    return "\n\n".join(parts)


def shortfall_of(result: TeamRunResult) -> str:
    """Say why a run did not finish, and which tasks are left."""
    left, done = [*result.rejected_tasks, *result.unfinished_tasks], len(result.done_tasks)
    head = f"{UNFINISHED} ({result.stop_reason}): {_REASONS[result.stop_reason]}."
    parts = [f"{head} Tasks done: {done:,} of {done + len(left):,}." if done or left else head]
    if result.error:
        parts.append(fence("error", cut(result.error, 2 * _MAX_REASON_CHARS)))
    if result.stop_reason == "waiting":
        asked = "\n".join(map(_question_line, result.questions[:_MAX_TASKS_LISTED]))
        parts += [fence("open-questions", asked), _CANNOT_ANSWER.format(quote(result.run_id))]
    if left:
        lines = [_line(task) for task in left[:_MAX_TASKS_LISTED]]
        if more := len(left) - len(lines):
            lines.append(f"and {more:,} more")
        parts.append(fence("not-done", "\n".join(lines)))
    return "\n\n".join(parts)


def _question_line(question: Question) -> str:
    about = ""
    if question.kind == "tool":
        about = f" The arguments: {json.dumps(question.arguments, ensure_ascii=False)}"
    elif question.plan:
        about = f" The tasks: {', '.join(quote(task.description) for task in question.plan)}"
    return f"- {question.id}: {' '.join(cut(question.text + about, _MAX_REASON_CHARS).split())}"


def _line(task: TeamTask) -> str:
    status = "blocked" if task.blocked or task.blocked_by else task.status.value
    line = f"- {quote(task.description)} ({status})"
    why = task.error or task.feedback
    return f"{line}: {' '.join(cut(why, _MAX_REASON_CHARS).split())}" if why else line
