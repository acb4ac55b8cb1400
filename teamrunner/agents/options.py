"""The settings of one member: its model, its workspace and additions to its prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.limits import MAX_DESCRIPTION_CHARS, check_count, checked_text
from teamrunner.core.text import quote
from teamrunner.llm.protocol import Effort, LLMClient
from teamrunner.llm.providers import WireFormat

Model = str | LLMClient
Workspace = str | PathLike[str] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class PromptSlots:
    """Additions to a definition's system prompt. Raises `TeamConfigError` for one that is no text.

    Attributes:
        role: Goes before the prompt.
        guidelines: Goes after it, under a heading.
        response_style: Goes next, under a heading.
        extra: Goes last, as written.
    """

    role: str | None = None
    guidelines: str | None = None
    response_style: str | None = None
    extra: str | None = None

    def __post_init__(self) -> None:
        for slot in fields(self):
            if (text := getattr(self, slot.name)) not in (None, ""):
                checked_text(slot.name, text, MAX_DESCRIPTION_CHARS)


def system_prompt(prompt: str, slots: PromptSlots | None) -> str:
    if slots is None:
        return prompt
    parts = [
        slots.role,
        prompt,
        slots.guidelines and f"Guidelines:\n{slots.guidelines}",
        slots.response_style and f"Response style:\n{slots.response_style}",
        slots.extra,
    ]
    return "\n\n".join(filter(None, parts))


@dataclass(frozen=True, slots=True, kw_only=True)
class TeamMemberOptions:
    """Settings for one member. Each that is left out comes from the definition or the agent.

    Attributes:
        model: "provider/name", an alias or an `LLMClient`.
        workspace: A folder of the member's own, which it edits in place. Its retries stay with
            it, and a reviewer elsewhere cannot read it.
        prompt_slots: Additions to the system prompt.
        max_steps: The most turns of the model in one piece of work.
        concurrency: Calls at once, in each run: by default 1, or for a reviewer the workers' total.
            Only `add_lead`, `add_worker` and `add_reviewer` use this.
        escalate_to: The model for every attempt after the first.
        effort: How hard its model is to think: `"low"`, `"medium"` or `"high"`.
        wire_format: As on `Agent`, for the member's own model. So are the next two.
        extra_headers: Added to the agent's.
        extra_body: Added to the agent's.

    Raises:
        TeamConfigError: A count is under 1, or another setting is of the wrong kind.
    """

    model: Model | None = None
    workspace: Workspace = None
    prompt_slots: PromptSlots | None = None
    max_steps: int | None = None
    concurrency: int | None = None
    escalate_to: Model | None = None
    effort: Effort | None = None
    wire_format: WireFormat | None = None
    extra_headers: Mapping[str, str] | None = field(default=None, repr=False)
    extra_body: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_effort(self.effort)
        for name in ("max_steps", "concurrency"):
            if (count := getattr(self, name)) is not None:
                check_count(name, count)
        if not isinstance(self.prompt_slots, PromptSlots | None):
            kind = type(self.prompt_slots).__name__
            raise TeamConfigError(f"prompt_slots must be a PromptSlots, not {kind}")


def check_effort(effort: object) -> None:
    if effort is not None and effort not in get_args(Effort):
        raise TeamConfigError(unknown("effort", str(effort), get_args(Effort)))


def checked_workspace(workspace: object) -> Path | None:
    """Return the folder's real path, or raise `TeamConfigError` if it is not a folder."""
    if workspace is None:
        return None
    if not isinstance(workspace, str | PathLike):
        raise TeamConfigError(f"workspace must be a path or None, not {type(workspace).__name__}")
    try:
        folder = Path(workspace).expanduser().resolve()
        if workspace != "" and folder.is_dir():
            return folder
    except (OSError, ValueError, RuntimeError):
        pass
    raise TeamConfigError(
        f"the workspace {quote(str(workspace))} is not a folder; create it, or name another"
    )
