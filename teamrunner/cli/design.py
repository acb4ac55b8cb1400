"""Having the model design a team: `teamrunner plan` and `teamrunner run --auto`."""

import os
from collections.abc import Iterator
from pathlib import Path

from teamrunner.autoteam.builder import AutoTeamBuilder, members_of
from teamrunner.autoteam.plan import TeamPlan, choose_formation, graph_of, in_order, workers_of
from teamrunner.autoteam.team_file import write_team_file
from teamrunner.cli.flags import DEFAULT_MAX_AGENTS, Typed, budget_of, text_of
from teamrunner.cli.journal import RunRef, command_line, output_file
from teamrunner.cli.output import Status, counted, one_line, write_output
from teamrunner.cli.screen import Screen
from teamrunner.cli.settings import DesignedMember, Settings, file_of, may_hold_a_key, provider_of
from teamrunner.cli.signals import run_until_signal
from teamrunner.cli.summary import spending
from teamrunner.cli.team import check_can_run, team_of
from teamrunner.core.errors import FatalError, TeamConfigError
from teamrunner.core.text import quote
from teamrunner.core.usage import Usage
from teamrunner.llm.providers import PROVIDERS
from teamrunner.runner.spec import MemberSpec, TeamSpec


def plan(task: str, typed: Typed, output: str | None, *, force: bool) -> Status:
    """Design a team, print it, and save it as a team file if there is an `output`."""
    screen = Screen()
    spec, settings = team_of(Settings.of(typed), None, screen)
    # The file is checked before the plan is paid for.
    file = None if output is None else output_file(output, None, force=force)
    task = text_of("the task", task)
    designed, usage = run_until_signal(lambda: _design(task, spec, typed, screen))
    write_output("\n".join(_lines_of(designed)))
    if file:
        _save(file, designed, settings, spec.workspace, screen)
    screen.say(spending(usage), "dim")
    return Status.DONE


def design_roster(
    goal: str, spec: TeamSpec, typed: Typed, run: RunRef, screen: Screen
) -> tuple[list[DesignedMember], Usage]:
    """Check the set-up, design a run's members, and return them with what that cost."""

    async def as_owner() -> tuple[TeamPlan, Usage]:
        await check_can_run(spec)
        async with run.store.take(run.run_id):
            return await _design(goal, spec, typed, screen)

    designed, usage = run_until_signal(as_owner)
    screen.show("\n".join(_lines_of(designed)))
    screen.say(f"designing took {spending(usage)}", "dim")
    return list(map(_to_store, members_of(designed))), usage


async def _design(
    task: str, spec: TeamSpec, typed: Typed, screen: Screen
) -> tuple[TeamPlan, Usage]:
    assert spec.agent
    builder = AutoTeamBuilder().llm(spec.agent).workspace(spec.workspace)
    builder.max_agents(typed.get("max_agents", DEFAULT_MAX_AGENTS)).budget(budget_of(typed))
    screen.say("designing a team", "dim")
    try:
        return await builder.plan(task), builder.usage
    except BaseException as error:
        if builder.usage.total_tokens:
            screen.say(f"designing took {spending(builder.usage)}", "dim")
        if isinstance(error, FatalError):
            # With no plan yet, a bad key, model or address is a mistake in the command.
            raise TeamConfigError(str(error)) from None
        raise


def _to_store(member: MemberSpec) -> DesignedMember:
    own = member.definition
    assert own
    tools = None if own.tools is None else list(own.tools)
    return DesignedMember(
        member.role, member.id, member.introduction, own.prompt, tools, own.max_steps
    )


def _lines_of(plan: TeamPlan) -> Iterator[str]:
    """Yield the roster, its dependencies and the reason for its formation, safe to print."""
    agents, workers = {agent.id: agent for agent in plan.agents}, workers_of(plan)
    yield one_line(f"team {quote(plan.team_name)}, {counted(plan.agent_count, 'agent')}")
    if plan.reasoning:
        yield f"reasoning: {one_line(plan.reasoning)}"
    for id_ in in_order(graph_of(plan)):
        agent = agents[id_]
        yield one_line(f"- {id_}{'' if id_ in workers else ' (lead)'}: {agent.role}")
        details = {
            "capabilities": agent.capabilities,
            "tools": agent.tool_names,
            "needs": plan.dependencies.get(id_),
        }
        yield from (f"    {key}: {one_line(', '.join(v))}" for key, v in details.items() if v)
    yield f"formation: {plan.suggested_formation}, as {choose_formation(plan)[1]}"


def _save(
    file: Path, plan: TeamPlan, settings: Settings, workspace: Path | None, screen: Screen
) -> None:
    model, base_url = settings.model or settings.usual_model or "", settings.base_url
    if may_hold_a_key(base_url):
        screen.warn("base_url is not saved, as it may hold a key; give it to each run")
        base_url = None
    # A file's endpoint gets only a key that the file names.
    variables = PROVIDERS[provider_of(model)].key_variables if base_url else ()
    keys = {
        "model": f"local/{_relative(Path(path), file)}" if (path := file_of(model)) else model,
        "base_url": base_url,
        "api_key_env": next((each for each in variables if os.environ.get(each, "").strip()), None),
        "workspace": workspace and _relative(workspace, file),
        "worktrees": settings.worktrees,
        "in_place": settings.in_place,
        "protect": settings.protect,
        "checks": settings.check,
        "final_checks": settings.final_check,
    }
    needs_trust = write_team_file(file, plan.team_name, members_of(plan), keys)
    command = command_line("run", "GOAL", "--team", str(file), *["--trust"] * needs_trust)
    screen.show(f"saved; run it with: {command}")


def _relative(target: Path, file: Path) -> str:
    try:
        return Path(os.path.relpath(target.resolve(), file.absolute().parent.resolve())).as_posix()
    except ValueError:  # On Windows no relative path leads to another drive.
        return str(target)
