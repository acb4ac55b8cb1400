"""What a team file may hold. The published schema is made from these classes."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import GenerateJsonSchema

from teamrunner.agents.definition import MAX_PROMPT_CHARS
from teamrunner.autoteam.fields import (
    MAX_AGENTS,
    AnyCase,
    Count,
    Edited,
    Located,
    Name,
    Names,
    Text,
)
from teamrunner.autoteam.files.document import VERSION
from teamrunner.core.budget import Budget
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.llm.prices import Price
from teamrunner.tools.permissions import Permissions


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


class Rules(Edited):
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


class Endpoint(Edited):
    """A model, and how to reach it."""

    model: Line | None = None
    """`provider/name`."""
    base_url: Line | None = None
    """The endpoint, if not the provider's. It gets no key but the one in api_key_env."""
    api_key_env: Annotated[str, AfterValidator(_variable)] | None = None
    """The name of the environment variable that holds the key."""
    price: Annotated[Price | None, Located] = None
    """US dollars for a million tokens, in place of the listed price."""


class Member(Edited):
    """A place on the team. What is left out comes from its agent definition."""

    id: Name | None = None
    """By default the agent's name."""
    role: Annotated[TeamRole, AnyCase] = TeamRole.WORKER
    agent: Name | None = None
    """A definition from `agents`. By default the built-in one for the role."""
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


class Check(Edited):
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


class Worktrees(Edited):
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


class TeamFile(Endpoint):
    """A team for teamrunner."""

    name: Name | None = None
    """By default the file's name."""
    models: dict[
        Name,
        Annotated[Endpoint, BeforeValidator(_as_endpoint, json_schema_input_type=Endpoint | str)],
    ] = Field(default_factory=dict, max_length=MAX_AGENTS)
    """Further models, under the names that members and agent files use for them."""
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
    worktrees: Annotated[
        Worktrees | None, BeforeValidator(_as_worktrees, json_schema_input_type=Worktrees | bool)
    ] = None
    in_place: bool = False
    """Whether tasks edit the workspace itself, with no copies. Rejected edits then stay."""
    protect: Lines = Field(default_factory=list)
    """Patterns, from the workspace, of paths that no task may change."""


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def team_file_schema() -> dict[str, Any]:
    schema = TeamFile.model_json_schema(schema_generator=_ForEditors)
    for shape in schema["$defs"].values():
        # Past its first sentence a docstring speaks of Python.
        shape["description"] = re.split(r"(?<=\.)\s+(?=Raises|`)|\n\n", shape["description"])[0]
        if "enum" in shape:
            shape["enum"] = list(dict.fromkeys(shape["enum"]))
    version = {"const": VERSION, "description": "The format of this file."}
    schema["properties"] = {"version": version, **schema["properties"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
