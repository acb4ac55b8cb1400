"""What the planning model is asked. A small model copies any example, so none is shown."""

from typing import Any, Self

from teamrunner.autoteam.plan import GeneratedAgentConfig, Offer, TeamFormation, description_of
from teamrunner.core.prompts import LAST_REPLY_CHARS
from teamrunner.core.text import cut, fence
from teamrunner.tools.schemas import closed_object

_TOOL_SUMMARY_CHARS = 160
# Providers refuse a schema with much longer enums.
_MAX_ENUM = 200
PLAIN_WORDS = (
    "Your role in a team: ",
    "Do the task that you are given, completely, and report only what you really did.",
)


class Prompt(str):
    """A prompt with a `subject`, by which a replay matches it even if its words have changed."""

    subject: str

    @classmethod
    def about(cls, subject: str, parts: list[str]) -> Self:
        prompt = cls("\n\n".join(parts))
        prompt.subject = subject
        return prompt


def roster(task: str, offer: Offer, *, in_stages: bool) -> Prompt:
    """Ask for a roster. Stages say less than dependencies can, but cannot form a cycle."""
    parts = ["Design a team of AI agents for this task. Do not do the task.", fence("task", task)]
    keys = [
        '"id": a job title, in one word',
        '"role": the kind of work that it does, in a few words that name no topic',
        '"capabilities": a few skills',
    ]
    if offer.tools:
        lines = (f"{name}: {_summary(text)}" for name, text in offer.tools.items())
        parts.append(fence("tools", "\n".join(lines)))
        keys.append('"tool_names": only the listed tools that it needs')
    if in_stages:
        keys.append('"stage": a number from 1; it gets the results of the stage before its own')
    else:
        keys.append('"dependencies": the ids of earlier agents whose results it needs')
    parameters = '"is_lead", false unless it only directs the others and does no work itself'
    if len(offer.models) > 1:
        parts.append(fence("models", "\n".join(offer.models)))
        parameters += ', and "model", the listed one that suits it, by default the first'
    keys.append(f'"parameters": an object with {parameters}')
    parts += [
        f"Use the smallest team that will do, {offer.max_agents} at most: one agent is often "
        "enough. Planning and review are provided, so add no agent for them.",
        'Reply with only a JSON object with "reasoning" (one sentence), "team_name", "agents" and '
        f'"suggested_formation" ({", ".join(TeamFormation)}). Each agent has:\n' + "\n".join(keys),
    ]
    return Prompt.about(task, parts)


def correction(prompt: Prompt, reply: str, reason: str) -> Prompt:
    again = "Your last reply could not be used. Fix it, and reply again in full."
    last = fence("last-reply", cut(reply, LAST_REPLY_CHARS))
    return Prompt.about(prompt.subject, [prompt, again, last, fence("reason", reason)])


def roster_schema(offer: Offer, *, in_stages: bool) -> dict[str, Any]:
    """Describe a roster. Every list and text is bounded, since a small model may never stop."""
    agent = {"id": _text(40), "role": _text(200), "capabilities": _list(_text(60), 4)}
    if tools := list(offer.tools):
        name = _one_of(tools) if len(tools) <= _MAX_ENUM else _text(64)
        agent["tool_names"] = _list(name, len(tools))
    if in_stages:
        agent["stage"] = {"type": "integer", "minimum": 1, "maximum": offer.max_agents}
    else:
        # A map from id to ids is beyond the schemas that hosted providers enforce.
        agent["dependencies"] = _list(_text(40), max(offer.max_agents - 1, 1))
    parameters: dict[str, Any] = {"is_lead": {"type": "boolean"}}
    if len(offer.models) > 1:
        parameters["model"] = _one_of(list(offer.models))
    # No "system_prompt": one that is written with the task in view is about the task.
    agent["parameters"] = closed_object(parameters)
    return closed_object(
        {
            "reasoning": _text(400),
            "team_name": _text(60),
            "agents": _list(closed_object(agent), offer.max_agents) | {"minItems": 1},
            "suggested_formation": _one_of([formation.value for formation in TeamFormation]),
        }
    )


def system_prompt(agent: GeneratedAgentConfig) -> Prompt:
    """Ask for an agent's prompt. The task is not shown, so the prompt cannot be about it."""
    facts = [f"Role: {agent.role}"]
    facts += [f"Skills: {', '.join(agent.capabilities)}"] if agent.capabilities else []
    facts += [f"Tools: {', '.join(agent.tool_names)}"] if agent.tool_names else []
    if agent.parameters.get("is_lead"):
        facts.append("It leads a team, and plans the work of the others.")
    return Prompt.about(
        agent.id,
        [
            "Write the system prompt for this AI agent.",
            fence("agent", "\n".join(facts)),
            'In two to four sentences that begin with "You are", say what its role is and how to '
            "do it well. It will get many different tasks, so name no topic. "
            "Reply with only the prompt.",
        ],
    )


def plain_system_prompt(agent: GeneratedAgentConfig) -> str:
    """The prompt of an agent for which none was written."""
    before, after = PLAIN_WORDS
    return f"{before}{description_of(agent)}\n{after}"


def _summary(description: str) -> str:
    return " ".join(description.strip().partition("\n\n")[0].split())[:_TOOL_SUMMARY_CHARS]


def _text(most: int) -> dict[str, Any]:
    return {"type": "string", "maxLength": most}


def _one_of(names: list[str]) -> dict[str, Any]:
    return {"type": "string", "enum": names}


def _list(items: dict[str, Any], most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "maxItems": most}
