"""A session's tools for talking: asking the user, and leaving notes for the team's other tasks.

They act on the run and on nothing else. So they need no approval and no private copy, are safe to
run again, and are not among the tools by which a lead or the scheduler tells members apart.
"""

from teamrunner.calls.call import current_call
from teamrunner.core.errors import InboxError
from teamrunner.tools.tool import Tool, ToolError


async def _ask_user(question: str) -> str:
    try:
        return await current_call().ask(question)
    except InboxError as error:
        raise ToolError(f"Not asked: {error}.") from None


ASK_USER = Tool(
    "ask_user",
    "Ask the user, and wait for the answer. Use it only for what you cannot find out or sensibly "
    "decide yourself. They see nothing but the question.",
    {
        "type": "object",
        "properties": {"question": {"type": "string"}},
        "required": ["question"],
        "additionalProperties": False,
    },
    _ask_user,
)
