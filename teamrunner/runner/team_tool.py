"""A team as a plain async function, which agents of any framework can call as a tool."""

import re
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Annotated, Any, cast

from pydantic import Field

from teamrunner.core.errors import FatalError, PlanError, TeamConfigError, describe, unknown
from teamrunner.core.limits import MAX_GOAL_CHARS, checked_text
from teamrunner.core.roster import TeamRole
from teamrunner.core.team import AgentTeam
from teamrunner.core.text import cut, fence, quote
from teamrunner.runner.answer import UNFINISHED
from teamrunner.runner.bindings import TEAM_MARK
from teamrunner.runner.inner import InnerTeam
from teamrunner.runner.request import RunOptions, ToolOptions
from teamrunner.tools.tool import MAX_NAME_CHARS, check_name

if TYPE_CHECKING:
    from teamrunner.runner.runner import TeamRunner

TeamTool = Callable[[str], Coroutine[Any, Any, str]]

MAX_DESCRIPTION_CHARS = 10_000
# Some providers refuse a description of over 1,024 characters.
_MAX_SKILLS_CHARS = 500
_GOAL = "What the team should achieve, with all that it needs to know: it sees nothing else."


def tool_of(
    runner: "TeamRunner", name: str | None, description: str | None, options: ToolOptions
) -> TeamTool:
    inner = InnerTeam(runner, _checked(options))
    inner.checked()
    name = _name_for(runner.team) if name is None else name
    check_name(name)
    if description is None:
        description = _description_of(runner.team)

    async def ask_team(goal: Annotated[str, Field(description=_GOAL)]) -> str:
        # Some frameworks end their whole run at a tool's exception, where a model could go on.
        try:
            checked_text("the goal", goal, MAX_GOAL_CHARS)
        except TeamConfigError as error:
            return f"{UNFINISHED} (error): it did not start, because {error}."
        try:
            return await inner.answer(goal)
        except (PlanError, FatalError) as error:
            return f"{UNFINISHED} (error): it got no plan.\n\n{fence('error', describe(error))}"

    ask_team.__name__ = ask_team.__qualname__ = name
    ask_team.__doc__ = checked_text("the tool's description", description, MAX_DESCRIPTION_CHARS)
    setattr(ask_team, TEAM_MARK, (ask_team, inner))
    return ask_team


def _checked(options: ToolOptions) -> RunOptions:
    if "run_id" in options:
        raise TeamConfigError(
            "as_tool takes no run_id, since each call of the tool is a run of its own; "
            "to find those runs in a store, give them metadata="
        )
    for name in options.keys() - ToolOptions.__optional_keys__:
        raise TypeError(unknown("option", name, sorted(ToolOptions.__optional_keys__)))
    return cast(RunOptions, dict(options))


def _name_for(team: AgentTeam) -> str:
    words = re.findall("[a-z0-9]+", team.name.lower())
    return "_".join(["ask", *words, *([] if "team" in words else ["team"])])[:MAX_NAME_CHARS]


def _description_of(team: AgentTeam) -> str:
    workers = team.members_by_role(TeamRole.WORKER)
    skills = "; ".join(dict.fromkeys(w.description for w in workers if w.description))
    text = f"Give a goal to {quote(team.name)}, a team of agents, and get its work back."
    return (
        f"{text} Its workers: {' '.join(cut(skills, _MAX_SKILLS_CHARS).split())}"
        if skills
        else text
    )
