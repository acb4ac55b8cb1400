"""Agent definitions: what an agent is told and may use, and the three that are built in."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import MAX_DESCRIPTION_CHARS, check_count, checked_id, checked_text
from teamrunner.tools.permissions import Permissions

MAX_PROMPT_CHARS = 1_000_000
MAX_TOOLS = 1_000


@dataclass(frozen=True, slots=True)
class AgentDefinition:
    """A kind of agent. Raises `TeamConfigError` for a value that cannot work.

    Attributes:
        name: What a registry finds it by.
        description: What it is good for. The lead reads this when it assigns tasks.
        prompt: Its system prompt, used as written.
        tools: The names of the tools that it gets, kept as a tuple, or `None` for all.
        permissions: Rules that narrow the operator's, and never widen them.
        model: A model or an alias, resolved when the agent is bound.
        max_steps: The most turns of the model in one piece of work; 50 unless given.
    """

    name: str
    description: str = ""
    prompt: str = ""
    _: KW_ONLY
    tools: Sequence[str] | None = None
    permissions: Permissions | None = None
    model: str | None = None
    max_steps: int | None = None

    def __post_init__(self) -> None:
        checked_id("an agent's name", self.name)
        for field, limit in ("description", MAX_DESCRIPTION_CHARS), ("prompt", MAX_PROMPT_CHARS):
            object.__setattr__(self, field, _optional_text(field, getattr(self, field), limit))
        if self.tools is not None:
            object.__setattr__(self, "tools", _tool_names(self.tools))
        if not isinstance(self.permissions, Permissions | None):
            raise TeamConfigError(
                "permissions must be Permissions(allow=, ask=, deny=) or None, "
                f"not {type(self.permissions).__name__}"
            )
        if self.model is not None:
            checked_id("model", self.model)
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)


def _optional_text(name: str, value: object, limit: int) -> str:
    if isinstance(value, str) and not value.strip():
        return ""
    return checked_text(name, value, limit)


def _tool_names(tools: object) -> tuple[str, ...]:
    if isinstance(tools, str | bytes) or not isinstance(tools, Sequence):
        raise TeamConfigError(
            f'tools must be a list of names such as ["read"], or None for all, '
            f"not {type(tools).__name__}"
        )
    if len(tools) > MAX_TOOLS:
        raise TeamConfigError(f"tools has {len(tools):,} names; keep to {MAX_TOOLS:,} or fewer")
    return tuple(dict.fromkeys(checked_id("a tool's name", name) for name in tools))


_READ_ONLY = ("read", "glob", "grep")

LEAD = AgentDefinition(
    "lead",
    "Turns a goal into tasks.",
    "You lead a team: you plan its work and put its results together. If there are files, look at "
    "only as many as the plan needs, since each worker reads for itself.",
    tools=_READ_ONLY,
)
WORKER = AgentDefinition(
    "worker",
    "Does any task.",
    "You do the task that you are given, completely, and report only what you really did. Nobody "
    "watches as you work, so settle small doubts yourself and say how. In a project, read before "
    "you change, keep to its conventions, change no more than the task needs, and run what shows "
    "that your change works. Make tool calls that do not depend on each other in one turn. Leave "
    "no scratch files behind.",
)
REVIEWER = AgentDefinition(
    "reviewer",
    "Judges whether a task was done.",
    "You review finished work, by the evidence. A worker's account is a claim: go by the diff, the "
    "checks and what you see for yourself. Look further only where those leave a doubt.",
    tools=(*_READ_ONLY, "bash"),
)
BUILTIN = (LEAD, WORKER, REVIEWER)


def is_built_in_reviewer(definition: AgentDefinition) -> bool:
    return (definition.name, definition.tools) == (REVIEWER.name, REVIEWER.tools)


def for_a_small_model(prompt: str) -> str:
    """Keep only the first sentence of a built-in prompt. More would distract such a model."""
    for each in BUILTIN:
        prompt = prompt.replace(each.prompt, each.prompt[: each.prompt.index(". ") + 1])
    return prompt
