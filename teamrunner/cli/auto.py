"""A team that a model designs: asking for it, showing it, seating it and saving it."""

import os
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import anyio.to_thread

from teamrunner.agents.agent import Agent
from teamrunner.agents.session import AgentSession
from teamrunner.autoteam.builder import AutoTeamBuilder
from teamrunner.autoteam.built import BuiltTeam
from teamrunner.autoteam.files.export import needs_trust, relative_to_file, write_team_file
from teamrunner.autoteam.graph import in_order
from teamrunner.autoteam.plan import TeamPlan
from teamrunner.autoteam.topology import first_fit
from teamrunner.cli.drive import wait_for
from teamrunner.cli.journal import Entry, command_line
from teamrunner.cli.recipe import Designed, Recipe, may_hold_a_key
from teamrunner.cli.screen import Screen
from teamrunner.cli.summary import spending
from teamrunner.cli.team import FlagTeam
from teamrunner.cli.wording import counted, one_line
from teamrunner.core.budget import Budget
from teamrunner.core.errors import FatalError, TeamConfigError
from teamrunner.core.text import quote
from teamrunner.core.usage import Usage
from teamrunner.llm.providers import PROVIDERS
from teamrunner.runner.checking import Checker
from teamrunner.workspace.git import GitWorktrees, InPlace, Isolation, PrivateCopies
from teamrunner.workspace.git.checkout import survey
from teamrunner.workspace.git.command import GitError
from teamrunner.workspace.saving import file_path


async def design(
    task: str,
    agent: Agent,
    workspace: Path | None,
    max_agents: int,
    budget: Budget | None,
    screen: Screen,
) -> BuiltTeam:
    builder = AutoTeamBuilder.create().llm(agent).workspace(workspace).max_agents(max_agents)
    screen.say("designing a team", "dim")
    built = None
    try:
        built = await builder.budget(budget).build(task)
    except FatalError as error:
        # With no plan yet, a bad key, model or address is a mistake in the command.
        raise TeamConfigError(str(error)) from None
    finally:
        if built is None and builder.usage.total_tokens:
            screen.say(f"designing took {spending(builder.usage)}", "dim")
    return built


def design_for_run(
    goal: str, recipe: Recipe, max_agents: int, budget: Budget | None, entry: Entry, screen: Screen
) -> tuple[Recipe, Usage]:
    """Return the recipe with a roster, and what that cost. What can fail for free fails first."""
    team = FlagTeam(recipe, entry.store, screen)
    agent = team.agent()

    async def as_owner() -> BuiltTeam:
        await try_isolation(team.isolation, team.workspace)
        await Checker(team.checks, team.final_checks).probe((), team.workspace)
        async with entry.store._own(entry.run_id):
            return await design(goal, agent, team.workspace, max_agents, budget, screen)

    built = wait_for(as_owner)
    screen.show("\n".join(described(built.plan)))
    screen.say(f"designing took {spending(built.usage)}", "dim")
    return replace(recipe, roster=_roster_of(built)), built.usage


async def try_isolation(isolation: Isolation | InPlace | None, workspace: Path | None) -> None:
    """Raise `TeamConfigError` if a run could make no worktrees or copies of the folder."""
    if isinstance(isolation, GitWorktrees):
        try:
            checkout = await anyio.to_thread.run_sync(survey, isolation.repo, ())
            await anyio.to_thread.run_sync(
                lambda: checkout.check_fits(checkout.commit_named("HEAD"))
            )
        except GitError as error:
            raise TeamConfigError(str(error)) from None
    elif workspace and not isinstance(isolation, InPlace):
        async with (isolation or PrivateCopies(workspace))._open(secrets.token_hex(8)):
            pass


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
    yield f"formation: {plan.suggested_formation}, as {first_fit(plan)[1]}"


def _roster_of(built: BuiltTeam) -> list[Designed]:
    """Return the seats of `built.runner()`, for a runner that keeps to --workers."""
    runner, roster = built.runner(), []
    for id_, member in runner.team.members.items():
        session = runner._bindings[id_]
        assert isinstance(session, AgentSession)
        own = session.definition
        tools = None if own.tools is None else list(own.tools)
        roster.append(
            Designed(member.role, id_, member.description, own.prompt, tools, own.max_steps)
        )
    return roster


def free_file(name: str, *, force: bool) -> Path:
    """Check the file before the plan is paid for. One that exists may hold a person's edits."""
    file = file_path("-o", name)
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
    verification: Mapping[str, object],
    screen: Screen,
) -> None:
    provider, _, name = (part.strip() for part in model.partition("/"))
    if provider.lower() == "local" and name.lower().endswith(".gguf"):
        model = f"local/{relative_to_file(Path(name).expanduser(), file)}"
    if may_hold_a_key(base_url):
        screen.warn("base_url is not saved, as it may hold a key; give it to each run")
        base_url = None
    # A file's endpoint gets only a key that the file names.
    variables = PROVIDERS[provider.lower()].key_variables if base_url else ()
    settings = {
        "model": model,
        "base_url": base_url,
        "api_key_env": next((each for each in variables if os.environ.get(each, "").strip()), None),
        "workspace": workspace and relative_to_file(workspace, file),
        **{key: value for key, value in verification.items() if value},
    }
    write_team_file(file, plan, settings)
    trust = ["--trust"] if needs_trust(settings) else []
    command = command_line("run", "GOAL", "--team", str(file), *trust)
    screen.show(f"saved; run it with: {command}")
