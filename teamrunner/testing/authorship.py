"""Telling the user's share of a request from teamrunner's own wording.

A later release may word its prompts anew, and a recording must still replay. It is then held to the
user's share alone. What is in doubt counts as ours: a change there gets a warning, not a failure.
"""

from functools import cache
from hashlib import sha256
from pathlib import Path

from teamrunner.agents import agent, definition, loop
from teamrunner.autoteam import prompts as planning
from teamrunner.calls.call import CURRENT
from teamrunner.core.plans import OUTPUT_ID
from teamrunner.core.stages import CallRequest
from teamrunner.core.tool_schema import ToolSchema
from teamrunner.llm.protocol import Message
from teamrunner.runner import inner
from teamrunner.tools import toolbox
from teamrunner.tools.permissions import BUILT_IN

_SLOT_HEADINGS = ("Guidelines:\n", "Response style:\n")


@cache
def fingerprint(package: Path = Path(__file__).parents[1]) -> str:
    """Name this code. Its words are all over it, and a version is shared by many commits."""
    digest = sha256()
    for file in sorted(package.rglob("*.py"), key=Path.as_posix):
        digest.update(file.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:16]


def brief_of(goal: str | None, ask: CallRequest, outer: str) -> str:
    """Return what the user gave for the prompt of one of a run's calls.

    An inner run's goal may be a prompt of ours, so it has the brief of the `outer` call.
    """
    task = [ask.task.description, ask.task.acceptance] if ask.task and not is_output(ask) else []
    return outer or "\n".join(filter(None, [goal, *task]))


def is_output(ask: CallRequest) -> bool:
    return ask.task is not None and ask.task.id.startswith(OUTPUT_ID)


def in_system(text: str) -> str:
    ours = [each.prompt for each in definition.BUILTIN]
    for words in (*ours, agent.IN_A_WORKSPACE, *planning.PLAIN_WORDS, *_SLOT_HEADINGS):
        text = text.replace(words, "")
    return "\n".join(filter(None, text.split("\n")))


def in_prompt(text: str, brief: str) -> str:
    if isinstance(text, planning.Prompt):
        return text.subject
    if (call := CURRENT.get()) and call._ask.prompt and call._ask.prompt in text:
        return brief
    for words in (
        loop.LAST_TURN,
        loop.SUMMARISE,
        loop.FROM_NOTES,
        loop.SAY_SOMETHING,
        loop.CALL_PROPERLY,
        loop.CALL_AGAIN,
    ):
        text = text.partition(words)[0]
    return text.strip()


def in_tool(tool: ToolSchema, system: str) -> str:
    """Leave out the schema of its arguments, since we and pydantic write that."""
    if _is_built_in(tool, system):
        return ""
    return tool.name if _is_a_team(tool) else f"{tool.name}\n{tool.description}"


def in_result(result: Message, tool: ToolSchema | None, system: str) -> str:
    ours = tool is None or _is_built_in(tool, system) or _is_a_team(tool)
    text = result.text.removesuffix(loop.REPEATING)
    may_be_cut = len(text) > loop.SHOWN_CHARS or loop.CUT_MARK in text
    if ours or may_be_cut or result.is_error or text == toolbox.NO_OUTPUT:
        return ""
    return text


def _is_built_in(tool: ToolSchema, system: str) -> bool:
    # With no workspace, a user's tool may have such a name.
    in_workspace = tool.name in BUILT_IN and agent.IN_A_WORKSPACE in system
    return in_workspace or tool.description == loop.READ_CUT.description


def _is_a_team(tool: ToolSchema) -> bool:
    return inner.GOAL_DESCRIPTION in str(tool.parameters)
