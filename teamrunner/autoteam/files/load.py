"""Making a runner from a team file."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from teamrunner.agents.agent import Agent
from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.options import Model, TeamMemberOptions, Workspace, checked_workspace
from teamrunner.agents.registry import AgentRegistry
from teamrunner.agents.session import AgentSession
from teamrunner.autoteam.files.document import at, read_document, validated
from teamrunner.autoteam.files.reach import Reach
from teamrunner.autoteam.files.team_format import Member, Rules, TeamFile
from teamrunner.autoteam.files.verifying import checks_from, isolation_from
from teamrunner.autoteam.graph import depths
from teamrunner.autoteam.seating import free_id, introduction, safe_id
from teamrunner.calls.log import logger
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.team import AgentTeam
from teamrunner.core.text import quote
from teamrunner.llm.client import llm_client
from teamrunner.runner.request import RunnerOptions
from teamrunner.runner.runner import TeamRunner
from teamrunner.tools.gate import Approver
from teamrunner.tools.permissions import Permissions
from teamrunner.tools.rules import BUILT_IN
from teamrunner.workspace.saving import file_path


def load_team(
    path: str | PathLike[str],
    *,
    model: Model | None = None,
    base_url: str | None = None,
    workspace: Workspace = None,
    config: TeamConfig | None = None,
    tools: Iterable[object] = (),
    permissions: Permissions | None = None,
    approver: Approver | None = None,
    trust: bool = False,
    **options: Unpack[RunnerOptions],
) -> TeamRunner:
    """Return a runner for the team in a file. It blocks while it reads, and calls no model.

    `model`, `base_url`, `workspace`, `config` and `TeamRunner`'s options replace the file's.
    `tools`, `permissions` and `approver` are as on `Agent`, and the file can only narrow them.
    With `trust`, the file may name commands, a server on another machine, a price, a model to
    download, any variable as a key, and paths outside its own folder and the current one.

    Raises `TeamConfigError`, naming the file and the key at fault.
    """
    team = OpenedTeam.read(path, trust=trust)
    if config is not None:
        team.keys.config = config
    agent = team.agent(model, base_url, tools=tools, permissions=permissions, approver=approver)
    return team.runner(agent, team.workspace(workspace), **options)


@dataclass(frozen=True, slots=True)
class OpenedTeam:
    """A team file that has been read, and the steps from there to a runner.

    Journals keep `digest`, so it depends on what the file says and on nothing of ours.
    """

    path: Path
    keys: TeamFile
    reach: Reach
    digest: str

    @classmethod
    def read(
        cls, path: str | PathLike[str], *, trust: bool, config: Mapping[str, object] | None = None
    ) -> "OpenedTeam":
        """`config` holds defaults for the keys of that name which the file leaves out."""
        file = file_path("a team", path)
        with at(file):
            document = read_document(file)
            if "task_description" in document:
                raise TeamConfigError(
                    "is a saved plan, not a team file; read it with TeamPlan.load, "
                    "or write a team file with `teamrunner plan -o`"
                )
            digest = sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
            if config and isinstance(own := document.get("config", {}), dict):
                document["config"] = {**config, **own}
            return cls(file, validated(TeamFile, document), Reach(file, trust), digest)

    def workspace(self, given: Workspace) -> Path | None:
        """Return the folder to work in. One that is given takes the place of the file's."""
        if given is not None or self.keys.workspace is None:
            self.keys.workspace = None
            return checked_workspace(given)
        with at(f"{self.path}: workspace"):
            return checked_workspace(self.reach.path(self.keys.workspace))

    def own_workspaces(self) -> list[Path]:
        folders = []
        for index, member in enumerate(self.keys.members):
            with at(f"{self.path}: members[{index}]: workspace"):
                folders += [self.reach.path(member.workspace)] if member.workspace else []
        return folders

    def agent(
        self,
        model: Model | None,
        base_url: str | None,
        *,
        tools: Iterable[object] = (),
        permissions: Permissions | None = None,
        approver: Approver | None = None,
    ) -> Agent:
        aliases = {}
        for name, endpoint in self.keys.models.items():
            with at(f"{self.path}: models.{name}"):
                if endpoint.model is None:
                    raise TeamConfigError('the key "model" is missing')
                settings = self.reach.settings(endpoint)
                aliases[name] = llm_client(self.reach.model(endpoint.model), **settings)
        make = partial(
            Agent, model_aliases=aliases, tools=tools, permissions=permissions, approver=approver
        )
        if model is not None:
            # The file's endpoint and key belong to the file's model.
            return make(model, base_url=base_url)
        with at(self.path):
            if self.keys.model is None:
                raise TeamConfigError('names no model; add "model: provider/name"')
            return make(self._model(self.keys.model), **self.reach.settings(self.keys, base_url))

    def runner(
        self, agent: Agent, workspace: Path | None, **options: Unpack[RunnerOptions]
    ) -> TeamRunner:
        team = AgentTeam(self.keys.name or safe_id(self.path.stem) or "team", self.keys.config)
        runner = TeamRunner(team, **self._options(workspace, options))
        runner._setup.workspace = workspace
        with at(self.path):
            registry, members = self._registry(), self._members()
            total = sum(m.concurrency or 1 for m in members.values() if m.role is TeamRole.WORKER)
            for index, (id_, member) in enumerate(members.items()):
                with at(f"members[{index}]"):
                    session = self._session(member, registry, agent, workspace)
                    team.add_member(
                        id_,
                        member.role,
                        concurrency=member.concurrency
                        or (total if member.role is TeamRole.REVIEWER else 1),
                        description=introduction(session.definition.description, member.depends_on),
                        timeout=member.timeout or ...,
                    )
                    runner.bind_session(id_, session)
        return runner

    def _options(self, workspace: Path | None, given: RunnerOptions) -> dict[str, Any]:
        """Fill in what the caller left out. What the caller replaces needs no trust."""
        keys, reach = self.keys, self.reach
        options: dict[str, Any] = {name: each for name, each in given.items() if each is not None}
        with at(self.path):
            for name in ("checks", "final_checks"):
                if name not in options:
                    options[name] = checks_from(name, getattr(keys, name), reach)
            if "isolation" not in options:
                options["isolation"] = isolation_from(keys, workspace, reach)
        return {"budget": keys.budget} | options

    def _registry(self) -> AgentRegistry:
        registry = AgentRegistry()
        for written in self.keys.agents:
            with at("agents"):
                report = registry.load(path := self.reach.path(written))
            if (report.warnings or report.skipped) and (log := logger(logging.WARNING)):
                log.warning(
                    "some agent files were not read as written; `teamrunner agents` says why",
                    path=str(path),
                )
        return registry

    def _members(self) -> dict[str, Member]:
        """Give each member its id, and the team a lead if it has none."""
        listed = list(self.keys.members)
        if not any(member.role is TeamRole.LEAD for member in listed):
            listed.append(Member(role=TeamRole.LEAD))
        given = {member.id for member in listed if member.id}
        members: dict[str, Member] = {}
        for index, member in enumerate(listed):
            id_ = member.id or free_id(member.agent or member.role.value, given | members.keys())
            if id_ in members:
                raise TeamConfigError(f"members[{index}].id: {quote(id_)} is taken; choose another")
            members[id_] = member
        workers = {id_: m.depends_on for id_, m in members.items() if m.role is TeamRole.WORKER}
        if not workers:
            raise TeamConfigError('members: there is no worker; add one with "role: worker"')
        for index, member in enumerate(listed):
            if lost := next((name for name in member.depends_on if name not in workers), None):
                missing = unknown("worker", lost, workers)
                raise TeamConfigError(f"members[{index}].depends_on: {missing}")
        with at("depends_on"):
            depths(workers)
        return members

    def _session(
        self, member: Member, registry: AgentRegistry, agent: Agent, workspace: Path | None
    ) -> AgentSession:
        with at("agent"):
            base = registry.get(member.agent or member.role.value)
        with at("workspace"):
            own = checked_workspace(member.workspace and self.reach.path(member.workspace))
        with at("tools"):
            _check_tools(member.tools or (), agent, own or workspace)
        changes = member.model_dump(
            include={"description", "prompt", "tools", "max_steps"}, exclude_none=True
        )
        definition = replace(
            base,
            permissions=_narrowed(base, self.keys.permissions, member.permissions),
            model=None if member.model else base.model and self.reach.model(base.model),
            **changes,
        )
        clients: dict[str, Any] = {}
        for key in ("model", "escalate_to"):
            with at(key):
                name = getattr(member, key)
                clients[key] = name and agent._clients.get(self._model(name))
        options = TeamMemberOptions(workspace=own, **clients)
        session = agent.session_for_agent(workspace, definition, options)
        session._own_workspace = own is not None
        return session

    def _model(self, name: str) -> str:
        aliases = self.keys.models
        if aliases and "/" not in name and name.casefold() not in map(str.casefold, aliases):
            raise TeamConfigError(unknown("model", name, aliases))
        return self.reach.model(name)


def _check_tools(names: Iterable[str], agent: Agent, workspace: Path | None) -> None:
    pool = agent._equipment.pool
    own = [tool.name for tool in pool.tools]
    known = [*BUILT_IN, *own]
    for name in names:
        if name in BUILT_IN and not workspace and name not in own:
            raise TeamConfigError(f'{quote(name)} needs a folder to work in; add "workspace: ."')
        # What a server offers is known only once a run connects to it.
        if name not in known and not pool.servers:
            raise TeamConfigError(unknown("tool", name, known))


def _narrowed(definition: AgentDefinition, *layers: Rules) -> Permissions:
    """Add the file's rules to the definition's. Two lists of `only` would add up, so one holds."""
    own = definition.permissions or Permissions()
    only = list(own.only)
    for rules in layers:
        again = {_tool_of(rule) for rule in only} & {_tool_of(rule) for rule in rules.only}
        if again:
            raise TeamConfigError(
                f'permissions: "only" is given twice for {quote(min(again))}, among the team, the '
                "member and its agent file; keep one"
            )
        only += rules.only
    return Permissions(
        allow=own.allow,
        ask=[*own.ask, *(rule for rules in layers for rule in rules.ask)],
        deny=[*own.deny, *(rule for rules in layers for rule in rules.deny)],
        only=only,
    )


def _tool_of(rule: str) -> str:
    # Patterns on these two hold for each other.
    return rule.partition("(")[0].strip().lower().replace("edit", "write")
