"""The team that the flags describe."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from teamrunner.agents.agent import Agent
from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.registry import AgentRegistry
from teamrunner.agents.session import AgentSession
from teamrunner.cli.screen import Screen
from teamrunner.cli.wording import counted
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.prompts import MAX_LISTED
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.team import AgentTeam
from teamrunner.core.text import quote
from teamrunner.runner.runner import TeamRunner

_SEATS = {"lead": TeamRole.LEAD, "reviewer": TeamRole.REVIEWER}

Roster = list[tuple[TeamRole, AgentDefinition]]


def roster_from(paths: Sequence[str], screen: Screen) -> Roster:
    """Seat the definitions in these files and folders, and built-in ones where none fits."""
    registry = AgentRegistry()
    seats = {role: registry.get(name) for name, role in _SEATS.items()}
    workers: dict[str, AgentDefinition] = {}
    anyone = registry.get("worker")
    for path in paths:
        report = registry.load(path)
        details = f"`teamrunner agents {shlex.quote(path)}`"
        if not report.loaded:
            raise TeamConfigError(f"--agents {quote(path)} holds no agent; {details} says why")
        if report.skipped or report.warnings:
            skipped, warnings = len(report.skipped), counted(len(report.warnings), "warning")
            screen.warn(f"{skipped:,} skipped and {warnings} in --agents; {details} lists them")
        for definition in report.loaded:
            if role := _SEATS.get(definition.name.casefold()):
                seats[role] = definition
            else:
                workers[definition.name] = definition
    if len(workers) > MAX_LISTED:
        raise TeamConfigError(
            f"--agents holds {len(workers):,} workers, and the lead can choose among {MAX_LISTED}; "
            "give --agents once for each subfolder or file that the goal needs"
        )
    return [*seats.items(), *((TeamRole.WORKER, each) for each in workers.values() or [anyone])]


def runner_for(
    roster: Roster,
    agent: Agent,
    workspace: Path | None,
    config: TeamConfig,
    at_once: int,
    screen: Screen,
) -> TeamRunner:
    """Make a runner on which `at_once` tasks are worked on at a time, by whichever workers."""
    team = AgentTeam("teamrunner", config)
    team._crew_limit = at_once
    runner = TeamRunner(team)
    unusable: set[str] = set()
    for role, definition in roster:
        session = _session(agent, workspace, definition, unusable, screen)
        team.add_member(
            definition.name, role, concurrency=at_once, description=definition.description
        )
        runner.bind_session(definition.name, session)
    return runner


def _session(
    agent: Agent,
    workspace: Path | None,
    definition: AgentDefinition,
    unusable: set[str],
    screen: Screen,
) -> AgentSession:
    """One file in a collection must neither stop the run nor start a download."""
    model = definition.model
    if model and model not in unusable:
        why = "only --model can name a local model"
        if model.partition("/")[0].strip().lower() != "local":
            try:
                return agent.session_for_agent(workspace, definition)
            except TeamConfigError as error:
                why = str(error)
        unusable.add(model)
        screen.warn(f"agents that ask for {quote(model)} get --model instead: {why}")
    return agent.session_for_agent(workspace, replace(definition, model=None))
