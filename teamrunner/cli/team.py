"""From a run's settings to its `TeamSpec`: the default team, or a team file under the flags."""

import json
import secrets
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio.to_thread
import typer

from teamrunner.agents.agent import Agent
from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.options import checked_workspace
from teamrunner.agents.registry import AgentRegistry
from teamrunner.cli.approval import FlagApprover, checked_rules
from teamrunner.cli.flags import NO_MODEL, flag
from teamrunner.cli.journal import usual_files
from teamrunner.cli.output import Status, counted, write_error
from teamrunner.cli.screen import Screen
from teamrunner.cli.settings import DesignedMember, Settings, provider_of
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.prompts import MAX_LISTED
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.text import quote
from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.runner.candidates import Consensus
from teamrunner.runner.checks import Checker
from teamrunner.runner.runner import TeamRunner, build_runner
from teamrunner.runner.spec import (
    DEFAULT_CONFIG,
    MemberSpec,
    TeamSpec,
    built_in,
    default_team,
    free_id,
    slug,
)
from teamrunner.store.protocol import Store
from teamrunner.tools.mcp import MCPServer
from teamrunner.tools.permissions import Permissions

if TYPE_CHECKING:
    from teamrunner.workspace.git import InPlace, Isolation

# By the format of a run's settings, how the command's defaults differed from TeamConfig's.
_CONFIG_DEFAULTS: dict[int, dict[str, Any]] = {1: {"synthesize": True}, 2: DEFAULT_CONFIG}
_NO_LEAD = "that --worker cannot plan or review; add --model, or both --lead and --reviewer"
_AGENT_KEYWORDS = ("wire_format", "effort", "fallback", "web")
_FOR_WORKERS = ("effort", "web", "mcp")
_FOR_OUR_AGENTS = ("model", "base_url", "extra_body", "mcp", *_AGENT_KEYWORDS)


def team_of(settings: Settings, store: Store | None, screen: Screen) -> tuple[TeamSpec, Settings]:
    """Return the team, and the settings with its file's digest and its repository filled in.

    `store` is None for a command that starts no run itself. The team then has no approver either.
    """
    options: dict[str, Any] = {"store": store}
    for name, lines in ("checks", settings.check), ("final_checks", settings.final_check):
        if lines:
            from teamrunner.checks import CommandCheck

            options[name] = [CommandCheck(line, network=settings.network) for line in lines]
    if settings.candidates:
        options["consensus"] = Consensus(settings.candidates)
    servers, settings = _mcp_servers(settings)
    if settings.team is None:
        spec = _from_flags(settings, options, servers, screen)
    else:
        with _file_errors(settings):
            spec, digest = _from_file(settings, options, servers, screen)
        settings = replace(settings, team_digest=digest)
    if all(each.executor for each in spec.workers):
        who, flags = ("worker", _FOR_WORKERS) if spec.agent else ("member", _FOR_OUR_AGENTS)
        if idle := [flag(name) for name in flags if getattr(settings, name)]:
            screen.warn(f"every {who} is another program, and none gets {' or '.join(idle)}")
    if spec.agent and servers and spec.workspace and not settings.in_place:
        screen.warn("MCP servers see your own folder: what they write there passes no review")
    if store:
        spec = replace(spec, hidden_files=usual_files())
        _warn_of_default_journal(spec, store, screen)
    return spec, replace(settings, repository=_repository(spec))


def runner_of(spec: TeamSpec, settings: Settings) -> TeamRunner:
    with _file_errors(settings):
        return build_runner(spec)


def _mcp_servers(settings: Settings) -> tuple[list[MCPServer], Settings]:
    """Return the servers of --mcp, and the settings with the digest of its files."""
    if not settings.mcp:
        return [], settings
    from teamrunner.agents.mcp_file import read_servers

    read = [
        read_servers(path, Path(settings.workspace or settings.folder)) for path in settings.mcp
    ]
    digest = " ".join(each for _, each in read)
    if settings.mcp_digest not in (None, digest):
        # An agent may have changed it, and its servers would run outside the sandbox.
        again = shlex.join(word for path in settings.mcp for word in ("--mcp", path))
        raise TeamConfigError(
            f"the MCP servers' file has changed since the run began; if you trust it, add {again}"
        )
    return [each for servers, _ in read for each in servers], replace(settings, mcp_digest=digest)


def _from_flags(
    settings: Settings, options: dict[str, Any], servers: list[MCPServer], screen: Screen
) -> TeamSpec:
    folder = checked_workspace(
        settings.workspace or (settings.folder if settings.worktrees else None)
    )
    if isolation := _isolation(settings, folder):
        options["isolation"] = isolation
    rules = _permissions(settings, folder, options["store"], screen)
    model, programs = settings.model or settings.usual_model, _programs(settings)
    agent = None
    if settings.agents or not all(programs.values()):
        if not model:
            raise TeamConfigError(NO_MODEL if not settings.worker else _NO_LEAD)
        equipment = _equipment(settings, servers)
        agent = Agent(model, base_url=settings.base_url, **rules, **equipment)
    if settings.allow and not (folder or servers):
        screen.warn("--allow does nothing without --workspace, which brings the tools")
    config = _with_flags(TeamConfig(**_CONFIG_DEFAULTS[settings.version]), settings)
    spec = default_team(agent, folder, settings.workers, config, options)
    if settings.roster:
        return with_roster(spec, settings.roster)
    if agent:
        definitions = _with_usable_models(_load_agents(settings.agents, screen), agent, screen)
        spec = _with_definitions(spec, definitions)
    return _with_programs(spec, programs, rules) if any(programs.values()) else spec


def _isolation(settings: Settings, folder: Path | None) -> "InPlace | Isolation | None":
    if not (folder or settings.in_place):
        return None
    from teamrunner.workspace.git import GitWorktrees, InPlace, PrivateCopies

    if settings.in_place or not folder:
        return InPlace()
    if settings.worktrees:
        base = "HEAD" if settings.base is None else settings.base
        return GitWorktrees(folder, base=base, protect=settings.protect)
    return PrivateCopies(folder, protect=settings.protect) if settings.protect else None


def _repository(spec: TeamSpec) -> str | None:
    """Return the folder that the team's worktrees are made of, if it has any."""
    if (isolation := spec.options.get("isolation")) is None:
        return None
    from teamrunner.workspace.git import GitWorktrees

    return str(isolation.repo) if isinstance(isolation, GitWorktrees) else None


def _programs(settings: Settings) -> dict[TeamRole, list[str]]:
    """Return the command lines for each role. With no model, a worker's agent fills the others."""
    lines = {
        TeamRole.LEAD: [] if settings.lead is None else [settings.lead],
        TeamRole.REVIEWER: [] if settings.reviewer is None else [settings.reviewer],
        TeamRole.WORKER: settings.worker,
    }
    vacant = [role for role, given in lines.items() if not given]
    if vacant and not (settings.model or settings.usual_model):
        from teamrunner.agents.coding import is_general

        if able := [line for line in settings.worker if is_general(line)]:
            lines |= dict.fromkeys(vacant, able[:1])
    return lines


def _with_programs(
    spec: TeamSpec, programs: Mapping[TeamRole, Sequence[str]], rules: Mapping[str, Any]
) -> TeamSpec:
    """Put other programs in the place of the built-in members of their roles."""
    from teamrunner.agents.coding import coding_agent, name_of, option_with_a_key

    def stays(member: MemberSpec) -> bool:
        is_users = member.role is TeamRole.WORKER and member != built_in(TeamRole.WORKER)
        return is_users or not programs[member.role]

    members, made = list(filter(stays, spec.members)), dict[str, object]()
    for role, lines in programs.items():
        for line in lines:
            try:
                if option := option_with_a_key(line):
                    raise TeamConfigError(
                        "the line is stored with the run, so it may hold no key; leave out "
                        f"{option}, and put the key in its provider's variable or in a script"
                    )
                made[line] = made.get(line) or coding_agent(
                    line, permissions=rules["permissions"], approver=rules["approver"]
                )
            except TeamConfigError as error:
                raise TeamConfigError(f"--{role}: {error}") from None
            stem = slug(name_of(line)) if role is TeamRole.WORKER else ""
            id_ = free_id(stem or role.value, [each.id for each in members])
            members.append(MemberSpec(id=id_, role=role, executor=made[line]))
    return replace(spec, members=members)


def _equipment(settings: Settings, servers: list[MCPServer]) -> dict[str, Any]:
    """Return those keywords of `Agent` that flags were given for."""
    given = {name: getattr(settings, name) for name in (*_AGENT_KEYWORDS, "network")}
    try:
        given["extra_body"] = {**json.loads(settings.extra_body or "{}")}
    except (ValueError, TypeError, RecursionError) as error:
        raise TeamConfigError(f"--extra-body must be a JSON object ({error})") from None
    return {name: value for name, value in (given | {"tools": servers}).items() if value}


def _from_file(
    settings: Settings, options: dict[str, Any], servers: list[MCPServer], screen: Screen
) -> tuple[TeamSpec, str]:
    """Return the file's team with the typed flags laid over it, and the file's digest."""
    from teamrunner.autoteam.team_file import TeamFileReader, Worktrees, withheld
    from teamrunner.workspace.git import PrivateCopies

    defaults = _CONFIG_DEFAULTS[settings.version]
    file = TeamFileReader(settings.team or "", trust=settings.trust, config=defaults)
    if settings.team_digest not in (None, file.digest):
        # An agent may have changed it, and the user trusted only what it said before.
        screen.warn(f"{file.path} has changed since the run began")
        file.trust = False
    keys = file.keys
    keys.config = _with_flags(keys.config, settings)
    if settings.worktrees:
        keys.worktrees, keys.in_place = keys.worktrees or Worktrees(), False
    if keys.worktrees and settings.base is not None:
        keys.worktrees.base = settings.base
    if settings.in_place:
        keys.protect += keys.worktrees.protect if keys.worktrees else []
        keys.worktrees, keys.in_place = None, True
    PrivateCopies(settings.folder, protect=settings.protect)  # A mistake here is not the file's.
    keys.protect += settings.protect

    here = settings.folder if settings.worktrees and keys.workspace is None else None
    folder = file.workspace(settings.workspace or here)
    agent = file.agent(
        settings.model or (None if keys.model else settings.usual_model),
        settings.base_url,
        **_permissions(settings, folder, options["store"], screen),
        **_equipment(settings, servers),
    )
    for variable in sorted(file.withheld_keys):
        screen.warn(f"{withheld(variable)}, add --trust")
    spec = file.spec(agent, folder, options)
    if folder and not settings.workspace and options["store"]:
        where = "worktrees of " if keys.worktrees else "" if keys.in_place else "copies of "
        screen.say(f"agents work in {where}{folder}", "dim")
    return spec, file.digest


@contextmanager
def _file_errors(settings: Settings) -> Iterator[None]:
    """Keep an error about a team file's key, such as base_url, from being reworded as a flag's."""
    try:
        yield
    except TeamConfigError as error:
        if not (settings.team and str(error).startswith(f"{settings.team}: ")):
            raise
        write_error(str(error).replace("pass trust=True", "add --trust"))
        raise typer.Exit(Status.WRONG_SETUP) from None


def _with_flags(config: TeamConfig, settings: Settings) -> TeamConfig:
    return replace(
        config,
        max_rounds=settings.max_rounds or config.max_rounds,
        schedule=settings.schedule or config.schedule,
        max_replans=config.max_replans if settings.max_replans is None else settings.max_replans,
        synthesize=settings.synthesize or config.synthesize,
        require=settings.require or config.require,
        free_checks=config.free_checks and not settings.no_free_checks,
    )


def _permissions(
    settings: Settings, folder: Path | None, store: Store | None, screen: Screen
) -> dict[str, Any]:
    asks = settings.ask_later or screen.can_ask
    any_tool = bool(settings.mcp or settings.worker or settings.lead or settings.reviewer)
    for name in "allow", "deny":
        # A program has tools of its own, but none that is all but one of ours.
        for rule in getattr(settings, name) if not settings.mcp else ():
            if get_close_matches(rule, BUILT_IN, cutoff=0.75) and rule.islower():
                checked_rules(flag(name), [rule], any_tool=False)
    allow = checked_rules("--allow", settings.allow, any_tool=any_tool)
    return {
        "permissions": Permissions(deny=checked_rules("--deny", settings.deny, any_tool=any_tool)),
        "approver": FlagApprover(allow, folder, screen, asks=asks) if store else None,
        "ask_user": bool(settings.ask_user),
    }


def _warn_of_default_journal(spec: TeamSpec, store: Store, screen: Screen) -> None:
    """Warn if commands can reach the default journal. The run warns of its own."""
    if not any(edited := set(map(spec.folder_of, spec.members))):
        return
    from teamrunner.workspace.git import InPlace

    if not isinstance(spec.options.get("isolation"), InPlace):
        edited.discard(spec.workspace)
    journal = spec.hidden_files[0]
    inside = any(folder and journal.is_relative_to(folder) for folder in edited)
    if inside and journal.exists() and journal not in store.local_files():
        screen.warn(
            f"the journal {journal} is inside the workspace, where an agent's commands can "
            "read or remove it"
        )


def _load_agents(paths: Sequence[str], screen: Screen) -> list[AgentDefinition]:
    """Return the definitions in the files and folders of --agents."""
    registry, loaded = AgentRegistry(), dict[str, AgentDefinition]()
    for path in paths:
        report = registry.load(path)
        details = f"`teamrunner agents {shlex.quote(path)}`"
        if not report.loaded:
            raise TeamConfigError(f"--agents {quote(path)} holds no agent; {details} says why")
        if report.skipped or report.warnings:
            skipped, warnings = len(report.skipped), counted(len(report.warnings), "warning")
            screen.warn(f"{skipped:,} skipped and {warnings} in --agents; {details} lists them")
        loaded |= {definition.name: definition for definition in report.loaded}
    return list(loaded.values())


def _with_usable_models(
    definitions: Sequence[AgentDefinition], agent: Agent, screen: Screen
) -> Iterator[AgentDefinition]:
    """Drop each model that is local or cannot be used, so that one file cannot stop the run."""
    unusable = set()
    for model in dict.fromkeys(each.model for each in definitions if each.model):
        try:
            if provider_of(model) == "local":
                raise TeamConfigError("only --model can name a local model")
            agent.session_for_agent(None, AgentDefinition("trial", model=model))
        except TeamConfigError as error:
            unusable.add(model)
            screen.warn(f"agents that ask for {quote(model)} get --model instead: {error}")
    return (replace(each, model=None) if each.model in unusable else each for each in definitions)


def _with_definitions(spec: TeamSpec, definitions: Iterable[AgentDefinition]) -> TeamSpec:
    """Put these in place of built-in members: as the lead or reviewer if so named, else workers."""
    lead, reviewer, any_worker = spec.members
    named, workers = {"lead": lead, "reviewer": reviewer}, []
    for each in definitions:
        if (name := each.name.casefold()) in named:
            named[name] = replace(named[name], id=each.name, definition=each)
        else:
            workers.append(replace(any_worker, id=each.name, definition=each))
    if len(workers) > MAX_LISTED:
        raise TeamConfigError(
            f"--agents holds {len(workers):,} workers, and the lead can choose among {MAX_LISTED}; "
            "give --agents once for each subfolder or file that the goal needs"
        )
    return replace(spec, members=[*named.values(), *(workers or [any_worker])])


def with_roster(spec: TeamSpec, roster: Sequence[DesignedMember]) -> TeamSpec:
    """Put the members that --auto designed in place of the team's."""
    members = [
        MemberSpec(
            id=each.name,
            role=each.role,
            definition=AgentDefinition(
                each.name, each.description, each.prompt, tools=each.tools, max_steps=each.max_steps
            ),
        )
        for each in roster
    ]
    return replace(spec, members=members)


async def check_can_run(spec: TeamSpec) -> None:
    """Raise `TeamConfigError` if a run could not make its copies or start its checks."""
    from teamrunner.workspace.git import (
        GitError,
        GitWorktrees,
        InPlace,
        PrivateCopies,
        open_repository,
    )
    from teamrunner.workspace.git.checkout import survey

    folders = set(map(spec.folder_of, spec.workers)) - {None}
    workspace = spec.workspace or (folders.pop() if len(folders) == 1 else None)
    isolation = spec.options.get("isolation")
    if isinstance(isolation, GitWorktrees):
        try:
            checkout = await anyio.to_thread.run_sync(survey, isolation.repo, ())
            await anyio.to_thread.run_sync(
                lambda: checkout.check_fits(checkout.commit_named(isolation.base))
            )
        except GitError as error:
            raise TeamConfigError(str(error)) from None
    elif workspace and not isinstance(isolation, InPlace):
        async with open_repository(isolation or PrivateCopies(workspace), secrets.token_hex(8)):
            pass
    checker = Checker(spec.options.get("checks", ()), spec.options.get("final_checks", ()))
    await checker.probe((), workspace)
