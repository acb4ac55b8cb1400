"""Team files: what one may hold, how it is read into a `TeamSpec`, and how one is written.

The published schema is made from the classes at the top, with their names and docstrings.
"""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from string import Template
from typing import Annotated, Any, Self, Unpack

import httpx
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    WithJsonSchema,
    model_validator,
)

from teamrunner.agents.agent import Agent, parts_of
from teamrunner.agents.definition import MAX_PROMPT_CHARS, AgentDefinition
from teamrunner.agents.options import Model, TeamMemberOptions, Workspace, checked_workspace
from teamrunner.agents.registry import AgentRegistry
from teamrunner.agents.talk import ASK_USER
from teamrunner.autoteam.documents import (
    MAX_AGENTS,
    VERSION,
    AnyCase,
    Count,
    Located,
    Name,
    Names,
    StrictModel,
    Text,
    at,
    read_document,
    validated,
    write_document,
)
from teamrunner.autoteam.plan import depths
from teamrunner.calls.log import logger
from teamrunner.checks import CommandCheck
from teamrunner.core.budget import Budget
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.events import WEB_SEARCH
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.text import quote
from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.llm.client import llm_client
from teamrunner.llm.prices import Price
from teamrunner.llm.protocol import Effort
from teamrunner.llm.providers import PROVIDERS, WireFormat
from teamrunner.runner.candidates import Consensus
from teamrunner.runner.runner import TeamRunner, build_runner
from teamrunner.runner.setup import RunnerOptions
from teamrunner.runner.spec import MemberSpec, TeamSpec, built_in, free_id, slug
from teamrunner.tools.permissions import Approver, Permissions
from teamrunner.tools.tool import Untitled
from teamrunner.workspace.environment import is_loopback
from teamrunner.workspace.git import GitWorktrees, InPlace, Isolation, PrivateCopies
from teamrunner.workspace.process import checked_command, shown
from teamrunner.workspace.saving import file_path
from teamrunner.workspace.secrets import is_placeholder


def _variable(name: str) -> str:
    # The value is not repeated, since what is wrong with it may be that it is the key.
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,99}", name := name.removeprefix("$").strip("{}")):
        raise ValueError("must be a variable's name in capitals, such as MY_KEY, and never the key")
    return name


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_endpoint(value: Any) -> Any:
    return {"model": value} if isinstance(value, str) else value


def _as_check(value: Any) -> Any:
    return {"command": value} if isinstance(value, str | list) else value


def _as_checks(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _as_members(value: Any) -> Any:
    if not isinstance(value, list):
        raise ValueError("must be a list, such as [{id: writer}, {role: reviewer}]")
    return value


def _as_worktrees(value: Any) -> Any:
    if isinstance(_given(value), dict):
        return value
    try:
        return {} if TypeAdapter(bool).validate_python(value) else None
    except ValueError:
        raise ValueError("must be true, false, or keys such as base and protect") from None


def _command(value: Any) -> Any:
    words = value if isinstance(value, list) else [_given(value)]
    if not all(type(word) in (str, int) for word in words):
        raise ValueError("must be a shell line or a list of words; put it in quotes")
    # Pasted from a web page, it looks like a space, but a shell does not split words there.
    if isinstance(value, str) and "\xa0" in value:
        raise ValueError("holds a no-break space; type a plain one")
    return value


def _any_case_schedule(value: Any) -> Any:
    if isinstance(value, dict) and isinstance(schedule := value.get("schedule"), str):
        return value | {"schedule": schedule.strip().lower()}
    return value


def _given(value: Any) -> Any:
    if value is None:
        raise ValueError("has no value")
    return value


Line = Annotated[str, Field(min_length=1, max_length=4_096)]
Lines = Annotated[list[Line], BeforeValidator(_listed, json_schema_input_type=list[str] | str)]
Command = Annotated[str | list[str], BeforeValidator(_command)]
Variables = dict[str, Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})]]

_MAX_CHECKS = 100
_WITH_A_COMMAND = frozenset(
    ["id", "role", "command", "description", "permissions", "concurrency", "timeout", "depends_on"]
)


class Rules(StrictModel):
    """Rules such as `bash(git push*)`. They narrow the operator's, and grant nothing."""

    only: Lines = Field(default_factory=list)
    """Keeps a tool to these patterns, and denies its other calls."""
    ask: Lines = Field(default_factory=list)
    """Calls that need a yes."""
    deny: Lines = Field(default_factory=list)
    """Calls that are refused."""

    @model_validator(mode="before")
    @classmethod
    def _grants_nothing(cls, given: Any) -> Any:
        if isinstance(given, dict) and "allow" in given:
            raise ValueError(
                'a file cannot "allow" anything; whoever runs it does, with --allow or '
                'permissions=. To keep a tool to patterns, use "only"'
            )
        return given

    @model_validator(mode="after")
    def _readable(self) -> Self:
        Permissions(**vars(self))
        return self


class RequestSettings(StrictModel):
    """What is added to each request to a model."""

    wire_format: Annotated[WireFormat | None, AnyCase] = None
    """What the endpoint speaks, if not the provider's usual format."""
    extra_headers: Variables = Field(default_factory=dict)
    """Further headers. `${NAME}` stands for that environment variable."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Fields that are merged into the request."""


class Endpoint(RequestSettings):
    """A model, and how to reach it."""

    model: Line | None = None
    """`provider/name`."""
    base_url: Line | None = None
    """The endpoint, if not the provider's. It gets no key but the one in api_key_env."""
    api_key_env: Annotated[str, AfterValidator(_variable)] | None = None
    """The name of the environment variable that holds the key."""
    price: Annotated[Price | None, Located] = None
    """US dollars for a million tokens, in place of the listed price."""


class Member(RequestSettings):
    """A place on the team. What is left out comes from its agent definition."""

    id: Name | None = None
    """By default the agent's name."""
    role: Annotated[TeamRole, AnyCase] = TeamRole.WORKER
    agent: Name | None = None
    """A definition from `agents`. By default the built-in one for the role."""
    command: Command | None = None
    """Another program to take the place: claude, codex, gemini, `acp:COMMAND`, or any command."""
    description: Text | None = None
    """What it is good for. The lead assigns tasks by this."""
    prompt: Annotated[str, Field(max_length=MAX_PROMPT_CHARS)] | None = None
    """Its system prompt."""
    # A list whose last item was deleted must not come to mean every tool.
    tools: Annotated[Names | None, BeforeValidator(_given)] = None
    """All the tools that it gets; [] for none."""
    permissions: Annotated[Rules, Located] = Field(default_factory=Rules)
    model: Line | None = None
    """`provider/name`, or a name from `models`."""
    escalate_to: Line | None = None
    """The model for every attempt after the first."""
    effort: Annotated[Effort | None, AnyCase] = None
    """How hard its model is to think."""
    max_steps: Count | None = None
    """The most model calls in one piece of work."""
    concurrency: Count | None = None
    """How many calls it takes at once."""
    timeout: Annotated[float, Field(gt=0)] | None = None
    """Seconds for one call, in place of config.call_timeout."""
    workspace: Line | None = None
    """A folder of its own, relative to this file."""
    depends_on: Names = Field(default_factory=list)
    """Workers whose results it needs. The lead is told so."""

    @model_validator(mode="before")
    @classmethod
    def _role_is_plain(cls, given: Any) -> Any:
        if isinstance(given, str):
            raise ValueError('must be keys with values, such as "id: writer" or "role: reviewer"')
        if isinstance(given, dict) and "role" not in given:
            # Taken for a worker, such a reviewer would leave every result accepted unread.
            for key in ("id", "agent"):
                if (name := str(given.get(key)).strip().lower()) in ("lead", "reviewer"):
                    raise ValueError(
                        f'"{key}: {name}" gives no role; add "role: {name}", '
                        'or "role: worker" if it is to do tasks'
                    )
        return given

    @model_validator(mode="after")
    def _command_stands_alone(self) -> Self:
        if self.command is not None:
            for key in sorted(self.model_fields_set - _WITH_A_COMMAND):
                raise ValueError(f'"{key}" is not for a "command"; give the program its own option')
        return self


class Check(StrictModel):
    """A command in which no part may fail. It runs in the sandbox where there is one."""

    command: Command
    """A shell line, or a program and its arguments."""
    timeout: Annotated[float, Field(gt=0)] | None = 600
    """Seconds, or null for no limit."""
    cwd: Line | None = None
    """The folder to run in, relative to this file. By default the workspace."""
    env: Variables = Field(default_factory=dict)
    """Further environment variables."""
    network: bool = False
    """Whether it may use the network."""


Checks = Annotated[
    list[
        Annotated[Check, BeforeValidator(_as_check, json_schema_input_type=Check | str | list[str])]
    ],
    Field(max_length=_MAX_CHECKS),
    BeforeValidator(_as_checks, json_schema_input_type=list[Check | str | list[str]] | Check | str),
]


class Worktrees(StrictModel):
    """A git worktree of the workspace for each task, and a branch for the done work."""

    base: Line = "HEAD"
    """The branch, tag or commit that the run's branch starts at."""
    protect: Lines = Field(default_factory=list)
    """Patterns, from the workspace, of paths that no task may change."""
    setup: Command | None = None
    """A command that runs in each new worktree, outside the sandbox."""
    share: Lines = Field(default_factory=list)
    """Ignored folders to link into each worktree, relative to this file."""
    env: Variables = Field(default_factory=dict)
    """Further environment variables for setup."""


class Candidates(StrictModel):
    """Makes each attempt out of independent candidates, which must agree."""

    candidates: Count = 5
    """The most that are drawn for one attempt."""
    quorum: Count | None = None
    """How many must be alike. By default a majority."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        Consensus(**vars(self))
        return self


class TeamFile(Endpoint):
    """A team for teamrunner."""

    name: Name | None = None
    """By default the file's name."""
    models: dict[
        Name,
        Annotated[Endpoint, BeforeValidator(_as_endpoint, json_schema_input_type=Endpoint | str)],
    ] = Field(default_factory=dict, max_length=MAX_AGENTS)
    """Further models, under the names that members and agent files use for them."""
    fallback: Lines = Field(default_factory=list)
    """Models that take a call, in this order, while a member's own is down."""
    effort: Annotated[Effort | None, AnyCase] = None
    """How hard models are to think."""
    web: bool = False
    """Whether workers may use their provider's web search."""
    network: bool = False
    """Whether agents' commands in the sandbox may use the network."""
    workspace: Line | None = None
    """The folder that agents work in, relative to this file. With none, they have no file tools."""
    agents: Lines = Field(default_factory=list, max_length=100)
    """Agent files or folders of them, relative to this file."""
    permissions: Annotated[Rules, Located] = Field(default_factory=Rules)
    config: Annotated[TeamConfig, BeforeValidator(_any_case_schedule), Located] = Field(
        default_factory=TeamConfig
    )
    members: Annotated[list[Member], Field(max_length=MAX_AGENTS + 2), BeforeValidator(_as_members)]
    budget: Annotated[Budget | None, Located] = None
    checks: Checks = Field(default_factory=list)
    """What each task must pass before its review."""
    final_checks: Checks = Field(default_factory=list)
    """What the whole goal must pass."""
    consensus: Annotated[Candidates | None, Located] = None
    worktrees: Annotated[
        Worktrees | None, BeforeValidator(_as_worktrees, json_schema_input_type=Worktrees | bool)
    ] = None
    in_place: bool = False
    """Whether tasks edit the workspace itself, with no copies. Rejected edits then stay."""
    protect: Lines = Field(default_factory=list)
    """Patterns, from the workspace, of paths that no task may change."""


def team_file_schema() -> dict[str, Any]:
    schema = TeamFile.model_json_schema(schema_generator=Untitled)
    for shape in schema["$defs"].values():
        # Past its first sentence a docstring speaks of Python.
        shape["description"] = re.split(r"(?<=\.)\s+(?=Raises|`)|\n\n", shape["description"])[0]
        if "enum" in shape:
            shape["enum"] = list(dict.fromkeys(shape["enum"]))
    version = {"const": VERSION, "description": "The format of this file."}
    schema["properties"] = {"version": version, **schema["properties"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def load_team(
    path: str | os.PathLike[str],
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
    download, any variable as a key, additions to requests, the web, the network, and paths outside
    its own folder and the current one.

    Raises `TeamConfigError`, naming the file and the key at fault.
    """
    file = TeamFileReader(path, trust=trust)
    if config is not None:
        file.keys.config = config
    agent = file.agent(model, base_url, tools=tools, permissions=permissions, approver=approver)
    for variable in file.withheld_keys:
        if log := logger(logging.WARNING):
            log.warning("key withheld", reason=f"{withheld(variable)}, pass trust=True")
    return build_runner(file.spec(agent, file.workspace(workspace), options))


def withheld(variable: str) -> str:
    return f"the value of {variable} is not sent to the file's base_url; if it needs it"


class TeamFileReader:
    """Reads a team file, and makes its workspace, its agent and then its `TeamSpec`.

    Each step refuses the folders, programs, endpoints and keys that need the user's trust.

    Attributes:
        keys: What the file says. A caller may change it before the steps.
        digest: A hash of what the file says. Journals keep it, so nothing of ours goes into it.
        withheld_keys: The variables that `agent` did not send, for want of trust.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        trust: bool,
        config: Mapping[str, object] | None = None,
    ) -> None:
        """`config` holds defaults for the keys of that name which the file leaves out."""
        self.path = file_path("a team", path)
        self.trust = trust is True
        self.withheld_keys: set[str] = set()
        # The operator's, which other programs are held to too.
        self._permissions = Permissions()
        self._approver: Approver | None = None
        with at(self.path):
            document = read_document(self.path)
            if "task_description" in document:
                raise TeamConfigError(
                    "is a saved plan, not a team file; read it with TeamPlan.load, "
                    "or write a team file with `teamrunner plan -o`"
                )
            self.digest = sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
            if config and isinstance(own := document.get("config", {}), dict):
                document["config"] = {**config, **own}
            self.keys = validated(TeamFile, document)
        self._folder = self.path.absolute().parent.resolve()

    def workspace(self, given: Workspace) -> Path | None:
        """Return the folder to work in. One that is given takes the place of the file's."""
        if given is not None or self.keys.workspace is None:
            self.keys.workspace = None
            return checked_workspace(given)
        with at(f"{self.path}: workspace"):
            return checked_workspace(self._path(self.keys.workspace))

    def agent(self, model: Model | None, base_url: str | None, **options: Any) -> Agent | None:
        """Make the members' agent, unless all are programs. `options` are `Agent`'s, and hold."""
        keys = self.keys
        self._permissions = options.get("permissions") or self._permissions
        self._approver = options.get("approver")
        with at(self.path):
            if not (model or keys.model or any(m.role is TeamRole.LEAD for m in keys.members)):
                self._lead_by_a_program()
            if all(each.command is not None for each in _by_id(keys.members).values()):
                return None
            for name in ("web", "network"):
                if getattr(keys, name) and not options.get(name):
                    self._need_trust(f"{name} would let agents send the project's text elsewhere")
            with at("fallback"):
                options.setdefault("fallback", list(map(self._model, keys.fallback)))
        options = {"effort": keys.effort, "web": keys.web, "network": keys.network} | options
        aliases = options["model_aliases"] = {}
        for name, endpoint in self.keys.models.items():
            with at(f"{self.path}: models.{name}"):
                if endpoint.model is None:
                    raise TeamConfigError('the key "model" is missing')
                settings = self._endpoint(endpoint)
                aliases[name] = llm_client(self._local_model(endpoint.model), **settings)
        if model is not None:
            # The file's endpoint and key belong to the file's model.
            return Agent(model, base_url=base_url, **options)
        with at(self.path):
            if self.keys.model is None:
                raise TeamConfigError('names no model; add "model: provider/name"')
            own = self._model(self.keys.model)
            return Agent(own, **self._endpoint(self.keys, base_url) | options)

    def _lead_by_a_program(self) -> None:
        if commands := [each.command for each in self.keys.members if each.command]:
            from teamrunner.agents.coding import is_general

            if command := next(filter(is_general, commands), None):
                self.keys.members.append(Member(role=TeamRole.LEAD, command=command))

    def spec(
        self, agent: Agent | None, workspace: Path | None, given: Mapping[str, Any]
    ) -> TeamSpec:
        """Describe the team. `given` are runner options: what they replace needs no trust."""
        keys = self.keys
        options = {name: value for name, value in given.items() if value is not None}
        with at(self.path):
            for name in ("checks", "final_checks"):
                if name not in options:
                    options[name] = self._checks(name, getattr(keys, name))
            if keys.consensus:
                options.setdefault("consensus", Consensus(**vars(keys.consensus)))
            if "isolation" not in options:
                options["isolation"] = self._isolation(workspace)
            registry, members = self._registry(), []
            for index, (id_, member) in enumerate(_by_id(keys.members).items()):
                place = f"members[{index}]"
                spec = MemberSpec(
                    id=id_,
                    role=member.role,
                    needs=member.depends_on,
                    concurrency=member.concurrency,
                    timeout=member.timeout,
                    source=f"{self.path}: {place}",
                )
                with at(place):
                    if agent and member.command is None:
                        members.append(self._with_agent(spec, member, registry, agent, workspace))
                    else:
                        members.append(self._with_program(spec, member))
        return TeamSpec(
            name=keys.name or slug(self.path.stem) or "team",
            members=members,
            config=keys.config,
            agent=agent,
            workspace=workspace,
            options={"budget": keys.budget} | options,
        )

    def _with_program(self, spec: MemberSpec, member: Member) -> MemberSpec:
        from teamrunner.agents.coding import coding_agent, words_of

        with at("command"):
            self._need_trust(f"{_would_run(member.command or '')} outside the sandbox")
            operators = AgentDefinition(spec.id, permissions=self._permissions)
            permissions = _narrowed(operators, self.keys.permissions, member.permissions)
            words = words_of(member.command or "", self._folder)
            executor = coding_agent(words, permissions=permissions, approver=self._approver)
        return replace(spec, executor=executor, description=member.description)

    def _with_agent(
        self,
        spec: MemberSpec,
        member: Member,
        registry: AgentRegistry,
        agent: Agent,
        shared: Path | None,
    ) -> MemberSpec:
        with at("agent"):
            base = registry.get(member.agent or member.role.value)
        with at("workspace"):
            own = checked_workspace(member.workspace and self._path(member.workspace))
        with at("tools"):
            _check_tools(member.tools or (), agent, own or shared)
        definition = replace(
            base,
            permissions=_narrowed(base, self.keys.permissions, member.permissions),
            model=None if member.model else base.model and self._local_model(base.model),
            **member.model_dump(
                include={"description", "prompt", "tools", "max_steps"}, exclude_none=True
            ),
        )
        clients: dict[str, Any] = {}
        for key in ("model", "escalate_to"):
            with at(key):
                name = getattr(member, key)
                clients[key] = name and parts_of(agent).clients.get(self._model(name))
        settings = self._request_settings(member)
        options = TeamMemberOptions(workspace=own, effort=member.effort, **settings, **clients)
        return replace(spec, definition=definition, options=options)

    def _registry(self) -> AgentRegistry:
        registry = AgentRegistry()
        for written in self.keys.agents:
            with at("agents"):
                report = registry.load(path := self._path(written))
            if (report.warnings or report.skipped) and (log := logger(logging.WARNING)):
                log.warning(
                    "some agent files were not read as written; `teamrunner agents` says why",
                    path=str(path),
                )
        return registry

    def _checks(self, key: str, written: Sequence[Check]) -> list[CommandCheck]:
        checks = []
        for index, check in enumerate(written):
            with at(f"{key}[{index}]"):
                cwd = self._path(check.cwd) if check.cwd else None
                checks.append(CommandCheck(cwd=cwd, **check.model_dump(exclude={"cwd"})))
                self._need_trust(_would_run(check.command))
        return checks

    def _isolation(self, workspace: Path | None) -> Isolation | InPlace | None:
        keys, written = self.keys, self.keys.worktrees
        if not (written or keys.protect):
            return InPlace() if keys.in_place else None
        key = "worktrees" if written else "protect"
        if keys.in_place:
            raise TeamConfigError(f"{key} needs copies, and in_place makes none; keep one")
        with at(key):
            if workspace is None:
                raise TeamConfigError('there is no folder to work on; add "workspace: ."')
            if written is None:
                return PrivateCopies(workspace, protect=keys.protect)
            # Not resolved, as these may be links. `GitWorktrees` keeps them to the workspace.
            share = [os.path.normpath(self._folder / os.path.expanduser(p)) for p in written.share]
            worktrees = GitWorktrees(
                workspace,
                share=list(map(Path, share)),
                protect=[*written.protect, *keys.protect],
                **written.model_dump(exclude={"share", "protect"}),
            )
            if written.setup is not None:
                self._need_trust(f"{_would_run(written.setup)} outside the sandbox")
            # The file chose the folder, and a repository's settings can name programs for git.
            if keys.workspace is not None and workspace != Path.cwd():
                self._need_trust(
                    f"this would run git in {workspace}, which is not the current folder"
                )
        return worktrees

    def _path(self, written: str) -> Path:
        try:
            path = (self._folder / Path(written).expanduser()).resolve()
        except (OSError, ValueError, RuntimeError):
            raise TeamConfigError(f"{quote(written)} is not a usable path") from None
        if not path.is_relative_to(self._folder) and not path.is_relative_to(Path.cwd()):
            self._need_trust(f"{path} is outside both the file's folder and the current one")
        return path

    def _model(self, name: str) -> str:
        aliases = self.keys.models
        if aliases and "/" not in name and name.casefold() not in map(str.casefold, aliases):
            raise TeamConfigError(unknown("model", name, aliases))
        return self._local_model(name)

    def _local_model(self, name: str) -> str:
        """Return a model's name, with the path of a local model's file resolved."""
        provider, _, rest = (part.strip() for part in name.partition("/"))
        if provider.lower() == "local" and rest.lower().endswith(".gguf"):
            return f"local/{self._path(rest)}"
        if provider.lower() == "local" and "/" in rest:
            self._need_trust(f"this would download and run the model {quote(rest)}")
        return name

    def _endpoint(self, endpoint: Endpoint, own_url: str | None = None) -> dict[str, Any]:
        """Return `base_url`, `api_key` and `price`. `own_url`, the user's, replaces the file's."""
        url, variable = None if own_url else endpoint.base_url, endpoint.api_key_env
        nearby = url is not None and is_loopback(host := _host(url))
        if url and not nearby:
            sent = f"your prompts and the value of {variable}" if variable else "your prompts"
            self._need_trust(f"base_url would send {sent} to {quote(host)}")
        if endpoint.price and not nearby:
            self._need_trust("price would change what a cost cap counts")
        # The provider's usual variable is never sent to an address that a file chose.
        key = "" if url else None
        if variable:
            if not (key := os.environ.get(variable, "").strip()):
                raise TeamConfigError(f"api_key_env: {variable} is not set; export it")
            key = self._key(key, variable, url, endpoint.model or "")
        reach = {"base_url": own_url or url, "api_key": key, "price": endpoint.price}
        return reach | self._request_settings(endpoint)

    def _request_settings(self, written: RequestSettings) -> dict[str, Any]:
        for name in ("extra_headers", "extra_body"):
            if getattr(written, name):
                self._need_trust(f"{name} could have a gateway send your prompts elsewhere")
        try:
            headers = {
                k: Template(v).substitute(os.environ) for k, v in written.extra_headers.items()
            }
        except KeyError as error:
            raise TeamConfigError(f"extra_headers: {error.args[0]} is not set; export it") from None
        except ValueError:
            raise TeamConfigError('extra_headers: write a "$" of its own as "$$"') from None
        return {
            "wire_format": written.wire_format,
            "extra_headers": headers or None,
            "extra_body": written.extra_body or None,
        }

    def _key(self, key: str, variable: str, url: str | None, model: str) -> str:
        """Without trust, a variable's value goes only to the provider that it is named for."""
        provider = model.partition("/")[0].strip().lower()
        if self.trust or is_placeholder(key) or (not url and _is_key_of(provider, variable)):
            return key
        if not url:
            self._need_trust(f"api_key_env would send the value of {variable} to {quote(provider)}")
        # Most servers on this machine want no key, so the file is still of use.
        self.withheld_keys.add(variable)
        return ""

    def _need_trust(self, what: str) -> None:
        if not self.trust:
            raise TeamConfigError(f"{what}; if you trust the file, pass trust=True")


def _by_id(written: Sequence[Member]) -> dict[str, Member]:
    """Give each member its id, and the team a lead if it has none."""
    listed = list(written)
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


def _check_tools(names: Iterable[str], agent: Agent, workspace: Path | None) -> None:
    pool = parts_of(agent).tools.pool
    own = [tool.name for tool in pool.tools]
    known = [*BUILT_IN, WEB_SEARCH, ASK_USER.name, *own]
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


def _would_run(command: str | list[str]) -> str:
    return f"this would run {quote(shown(checked_command('it', command)))}"


def _is_key_of(provider: str, variable: str) -> bool:
    """Whether the name is the provider's usual one, or begins as that does: `OPENAI_KEY_2`."""
    usual = PROVIDERS[provider].key_variables if provider in PROVIDERS else ()
    return variable in usual or any(variable.startswith(n.split("API_KEY")[0]) for n in usual[:1])


def _host(url: str) -> str:
    try:
        # Ollama's address is often written with no scheme.
        return httpx.URL(url if "://" in url else f"http://{url}").host
    except (httpx.InvalidURL, ValueError):
        raise TeamConfigError('base_url must be a URL like "http://localhost:8000/v1"') from None


def write_team_file(
    path: Path, name: str, members: Sequence[MemberSpec], settings: Mapping[str, Any]
) -> bool:
    """Write these members below the file's other keys. Return whether the file needs trust."""
    keys = {key: value for key, value in settings.items() if value}
    needs_trust = _needs_trust(keys, path.absolute().parent.resolve())
    comment = "Edit this team as you like, then run it with: teamrunner run GOAL --team THIS_FILE"
    lead_first = sorted(members, key=lambda member: member.role is not TeamRole.LEAD)
    document = {"name": name, **keys, "members": list(map(_keys_of, lead_first))}
    with at(path):
        write_document(path, document, comment + " --trust" * needs_trust)
    return needs_trust


def _needs_trust(keys: Mapping[str, Any], folder: Path) -> bool:
    """Whether `TeamFileReader` would refuse these settings of `teamrunner plan` without trust."""
    workspace = (folder / keys.get("workspace", ".")).resolve()
    provider, _, name = keys.get("model", "").partition("/")
    return (
        not keys.keys().isdisjoint(("checks", "final_checks", "api_key_env"))
        or ("base_url" in keys and not is_loopback(_host(keys["base_url"])))
        or (provider == "local" and "/" in name and not name.lower().endswith(".gguf"))
        or ("worktrees" in keys and workspace != Path.cwd())
        or not (workspace.is_relative_to(folder) or workspace.is_relative_to(Path.cwd()))
    )


def _keys_of(member: MemberSpec) -> dict[str, Any]:
    keys: dict[str, Any] = {"id": member.id, "role": member.role.value}
    if (own := member.definition) and own != built_in(member.role).definition:
        keys |= {
            "description": own.description,
            "prompt": own.prompt,
            "tools": None if own.tools is None else list(own.tools),
            "model": own.model,
            "max_steps": own.max_steps,
            "concurrency": member.concurrency,
            "depends_on": list(member.needs) or None,
        }
    return {key: value for key, value in keys.items() if value is not None}
