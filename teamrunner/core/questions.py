"""What a run asks a person, and what it is told."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal

from teamrunner.core.tasks import PlannedTask, Verdict

QuestionKind = Literal["plan", "tool", "text"]
# A `Verdict` for a plan or a tool call, and else text.
Answer = Verdict | str


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """Something that a run needs a person to answer. The run's secrets are masked in it.

    Attributes:
        id: What to answer it by. It stands for just this plan, tool call or text.
        kind: `plan` and `tool` take a `Verdict`, and `text` takes text. The model gets the feedback
            on a tool call. A refused plan goes back to the lead, and the feedback on an approved
            one is guidance for all.
        text: The question, in words.
        task_id: The task that waits, if it is one.
        member_id: Who asks, or whose plan it is.
        plan: The tasks to approve.
        tool: The tool that is to be called, with `arguments`.
    """

    id: str
    kind: QuestionKind
    text: str
    task_id: str | None = None
    member_id: str | None = None
    plan: tuple[PlannedTask, ...] | None = None
    tool: str | None = None
    arguments: dict[str, Any] | None = None


@dataclass(slots=True)
class AskedQuestion:
    """A question of a call that has not ended.

    Attributes:
        call: The call's id.
        task_id: The call's task.
        tool_keys: The keys of the tool calls that it was asked in, the outermost first.
        taken: How often the call has continued with the answer. An approval is then used up.
        awaited: False once the call has waited for others and not for this one.
        stands: Whether its tool call has got no further than this.
    """

    question: Question
    call: str | None
    task_id: str | None
    tool_keys: tuple[str, ...]
    answer: Answer | None = None
    taken: int = 0
    awaited: bool = True
    stands: bool = True

    @property
    def is_about_the_plan(self) -> bool:
        """Whether it is the approval of this run's plan, and not of an inner team's."""
        return self.question.kind == "plan" and not self.tool_keys


class ToolVerdicts:
    """Whether each tool call was ever approved, since a retry may ask for the same one again."""

    def __init__(self) -> None:
        self._approved: dict[str, bool] = {}

    def add(self, question: Question, verdict: Verdict) -> None:
        call = _tool_call_of(question)
        self._approved[call] = verdict.approved or self._approved.get(call, False)

    def noted_in(self, question: Question) -> Question:
        """Return the question with a word on what was said when the same was asked before."""
        approved = self._approved.get(_tool_call_of(question)) if question.kind == "tool" else None
        if approved is None:
            return question
        said = "approved, and may have run" if approved else "refused"
        return replace(question, text=f"{question.text} Earlier, this same call was {said}.")


def _tool_call_of(question: Question) -> str:
    return json.dumps([question.tool, question.arguments], sort_keys=True)
