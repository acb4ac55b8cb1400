"""The team that the flags describe."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from teamrunner.agents.agent import Agent
from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.options import checked_workspace
from teamrunner.agents.registry import AgentRegistry
from teamrunner.agents.session import AgentSession
from teamrunner.checks import CommandCheck
from teamrunner.cli.approval import Approvals
from teamrunner.cli.journal import kept_from, warn_of_other_journal
from teamrunner.cli.recipe import CONFIG_DEFAULTS, Designed, Recipe
from teamrunner.cli.screen import Screen
from teamrunner.cli.wording import counted
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.prompts import MAX_LISTED
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.team import AgentTeam
from teamrunner.core.text import quote
from teamrunner.runner.runner import TeamRunner
from teamrunner.store.sqlite import SQLiteStore
from teamrunner.tools.permissions import Permissions
from teamrunner.tools.rules import BUILT_IN, Rule
from teamrunner.workspace.git import GitWorktrees, InPlace, Isolation, PrivateCopies

_SEATS = {"lead": TeamRole.LEAD, "reviewer": TeamRole.REVIEWER}

Roster = list[tuple[TeamRole, AgentDefinition]]


def roster_from(paths: Sequence[str], screen: Screen) -> Roster:
    """MemberInfo the definitions in these files and folders, and built-in ones where none fits."""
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


class FlagTeam:
    """A team that no team file describes."""

    def __init__(self, recipe: Recipe, store: SQLiteStore, screen: Screen) -> None:
        self._recipe, self._store, self._screen = recipe, store, screen
        self.workspace = folder = checked_workspace(
            recipe.workspace or (recipe.folder if recipe.worktrees else None)
        )
        self.isolation: Isolation | InPlace | None = InPlace() if recipe.in_place else None
        if folder and (recipe.worktrees or recipe.protect):
            kind = GitWorktrees if recipe.worktrees else PrivateCopies
            self.isolation = kind(folder, protect=recipe.protect)
        self.checks = [CommandCheck(line) for line in recipe.check]
        self.final_checks = [CommandCheck(line) for line in recipe.final_check]

    def agent(self, also_denied: Sequence[str] = ()) -> Agent:
        recipe = self._recipe
        return Agent(
            recipe.model or recipe.usual_model or "",
            base_url=recipe.base_url,
            permissions=denying([*recipe.deny, *also_denied]),
            approver=Approvals(recipe.allow, self.workspace, self._screen),
        )

    def runner(self) -> TeamRunner:
        """Make a runner on which --workers tasks are worked on at a time, by whichever workers."""
        recipe, folder, screen = self._recipe, self.workspace, self._screen
        agent = self.agent(kept_from([folder], self._store))
        if recipe.in_place:
            warn_of_other_journal([folder], self._store, screen)
        if recipe.allow and not folder:
            screen.warn("--allow does nothing without --workspace, which brings the tools")
        team = AgentTeam(
            "teamrunner", with_flags(TeamConfig(**CONFIG_DEFAULTS[recipe.version]), recipe)
        )
        team._role_concurrency = recipe.workers
        runner = TeamRunner(
            team,
            checks=self.checks,
            final_checks=self.final_checks,
            isolation=self.isolation,
            store=self._store,
        )
        unusable: set[str] = set()
        roster = [*map(_seat, recipe.roster)] or roster_from(recipe.agents, screen)
        for role, each in roster:
            team.add_member(
                each.name, role, concurrency=recipe.workers, description=each.description
            )
            runner.bind_session(each.name, _session(agent, folder, each, unusable, screen))
        return runner


def with_flags(config: TeamConfig, recipe: Recipe) -> TeamConfig:
    return replace(
        config,
        max_rounds=recipe.max_rounds or config.max_rounds,
        schedule=recipe.schedule or config.schedule,
        max_replans=config.max_replans if recipe.max_replans is None else recipe.max_replans,
        synthesize=recipe.synthesize or config.synthesize,
    )


def denying(rules: Sequence[str]) -> Permissions:
    """Refuse a --deny rule that names no tool, since it would keep agents from nothing."""
    for text in rules:
        try:
            rule = Rule.parse(text)
        except TeamConfigError as error:
            raise TeamConfigError(f"--deny: {error}") from None
        if not any(map(rule.names, BUILT_IN)):
            missing = unknown("tool", rule.tool, BUILT_IN)
            raise TeamConfigError(f"--deny: {missing} (a rule is written as 'read(secrets/**)')")
    return Permissions(deny=rules)


def _seat(member: Designed) -> tuple[TeamRole, AgentDefinition]:
    definition = AgentDefinition(
        member.name,
        member.description,
        member.prompt,
        tools=member.tools,
        max_steps=member.max_steps,
    )
    return member.role, definition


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
