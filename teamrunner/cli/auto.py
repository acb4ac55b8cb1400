"""A team that a model designs: asking for it, showing it, seating it and saving it."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from teamrunner.agents.agent import Agent
from teamrunner.agents.session import AgentSession
from teamrunner.autoteam.builder import AutoTeamBuilder
from teamrunner.autoteam.built import BuiltTeam
from teamrunner.autoteam.files.document import checked_path
from teamrunner.autoteam.files.export import relative_to_file, write_team_file
from teamrunner.autoteam.graph import in_order
from teamrunner.autoteam.plan import TeamPlan
from teamrunner.autoteam.topology import TopologySelector
from teamrunner.cli.drive import wait_for
from teamrunner.cli.screen import Screen
from teamrunner.cli.team import Roster
from teamrunner.cli.wording import counted, one_line
from teamrunner.core.budget import Budget
from teamrunner.core.errors import FatalError, PlanError, TeamConfigError
from teamrunner.core.text import quote
from teamrunner.core.usage import Usage
from teamrunner.llm.providers import PROVIDERS


def design(
    task: str,
    agent: Agent,
    workspace: Path | None,
    max_agents: int,
    budget: Budget | None,
    screen: Screen,
) -> BuiltTeam:
    builder = AutoTeamBuilder.create().llm(agent).workspace(workspace).max_agents(max_agents)
    screen.say("designing a team", "dim")
    try:
        return wait_for(lambda: builder.budget(budget).build(task))
    except FatalError as error:
        # With no plan yet, a bad key, model or address is a mistake in the command.
        raise TeamConfigError(str(error)) from None


def described(plan: TeamPlan) -> Iterator[str]:
    """Yield the roster, its dependencies and the reason for its formation, safe to print."""
    agents = {agent.id: agent for agent in plan.agents}
    yield one_line(f"team {quote(plan.team_name)}, {counted(plan.agent_count, 'agent')}")
    if plan.reasoning:
        yield f"reasoning: {one_line(plan.reasoning)}"
    for id_ in in_order(plan._graph):
        agent = agents[id_]
        yield one_line(f"- {id_}{'' if id_ in plan._workers else ' (lead)'}: {agent.role}")
        details = {
            "capabilities": agent.capabilities,
            "tools": agent.tool_names,
            "needs": plan.dependencies.get(id_),
        }
        yield from (f"    {key}: {one_line(', '.join(v))}" for key, v in details.items() if v)
    yield f"formation: {plan.suggested_formation}, as {TopologySelector.reason(plan)}"


def roster_of(built: BuiltTeam) -> Roster:
    """Return the seats of `built.runner()`, for a runner that keeps to --workers."""
    runner, roster = built.runner(), []
    for id_, member in runner.team.members.items():
        session = runner._bindings[id_]
        assert isinstance(session, AgentSession)
        definition = replace(session.definition, name=id_, description=member.description)
        roster.append((member.role, replace(definition, model=None)))
    return roster


def left_of(budget: Budget | None, spent: Usage) -> Budget | None:
    """Return what the run may spend, so that one ceiling holds for the design and the run."""
    if budget is None:
        return None
    tokens = budget.max_total_tokens and budget.max_total_tokens - spent.total_tokens
    cost = budget.max_cost_usd and budget.max_cost_usd - (spent.cost_usd or 0)
    if any(left is not None and left <= 0 for left in (tokens, cost)):
        raise PlanError("designing the team spent the budget; raise it")
    return replace(budget, max_total_tokens=tokens, max_cost_usd=cost)


def free_file(name: str, *, force: bool) -> Path:
    """Check the file before the plan is paid for. One that exists may hold a person's edits."""
    file = checked_path(name)
    if os.path.isdir(file) or not os.path.isdir(file.parent):
        raise TeamConfigError(f"-o {quote(name)} must be a file in a folder that exists")
    if os.path.lexists(file) and not force:
        raise TeamConfigError(f"{quote(name)} exists; choose another name, or add --force")
    return file


def save(
    file: Path,
    plan: TeamPlan,
    model: str,
    base_url: str | None,
    workspace: Path | None,
    screen: Screen,
) -> None:
    provider, _, name = (part.strip() for part in model.partition("/"))
    if provider.lower() == "local" and name.lower().endswith(".gguf"):
        model = f"local/{relative_to_file(Path(name).expanduser(), file)}"
    if base_url and "?" in base_url:
        screen.warn("base_url is not saved, as its query may hold a key; give it to each run")
        base_url = None
    # A file's endpoint gets only a key that the file names.
    variables = PROVIDERS[provider.lower()].key_variables if base_url else ()
    settings = {
        "model": model,
        "base_url": base_url,
        "api_key_env": next((each for each in variables if os.environ.get(each, "").strip()), None),
        "workspace": workspace and relative_to_file(workspace, file),
    }
    write_team_file(file, plan, settings)
    screen.say(f"saved; run it with: teamrunner run GOAL --team {shlex.quote(str(file))}")
