"""A scripted model that plans teams, leads, works and reviews, and short ways to write rosters."""

import inspect
import json
import re

from teamrunner import (
    AutoTeamBuilder,
    GeneratedAgentConfig,
    LLMResponse,
    Message,
    TeamPlan,
    Usage,
    current_call,
)

CALL = Usage(input_tokens=10, output_tokens=5, calls=1, cost_usd=0.25)


def agent(id, *needs, **fields):
    return {"id": id, "role": f"role of {id}", "dependencies": list(needs), **fields}


def roster(*agents, **fields):
    return json.dumps({"team_name": "crew", "reasoning": "why", "agents": agents, **fields})


def plan_of(graph, lead=None, **fields):
    """Make a plan from a map of ids to the ids that they need."""
    agents = [
        GeneratedAgentConfig(
            id=id_,
            role=f"role of {id_}",
            system_prompt=f"You are {id_}.",
            parameters={"is_lead": True} if id_ == lead else {},
        )
        for id_ in graph
    ]
    dependencies = {id_: list(needs) for id_, needs in graph.items()}
    return TeamPlan(task_description="a task", agents=agents, dependencies=dependencies, **fields)


class Model:
    """Gives the rosters in turn. `prompt`, `lead` and `work` are answers, or functions for them."""

    def __init__(self, *rosters):
        self.rosters = rosters
        self.prompt = lambda request: f"You are {re.search('Role: (.*)', text_of(request))[1]}."
        self.lead = json.dumps({"tasks": ["do it"]})
        self.work = lambda request: f"work of {current_call().member_id}"
        self.review = '{"feedback": "fine", "approved": true}'
        self.output = "all put together"
        self.asked = {kind: [] for kind in ("roster", "prompt", "lead", "work", "review", "output")}

    @property
    def calls(self):
        return sum(map(len, self.asked.values()))

    def roster(self, request):
        return self.rosters[min(len(self.asked["roster"]), len(self.rosters)) - 1]

    async def complete(self, request):
        kind = _kind(request)
        self.asked[kind].append(request)
        answer = getattr(self, kind)
        answer = answer(request) if callable(answer) else answer
        answer = await answer if inspect.isawaitable(answer) else answer
        if isinstance(answer, Exception):
            raise answer
        if isinstance(answer, LLMResponse):
            return answer
        return LLMResponse(Message("assistant", answer) if type(answer) is str else answer, CALL)


def text_of(request):
    return request.messages[0].text


def builder(model):
    return AutoTeamBuilder.create().llm(model)


def _kind(request):
    try:
        call = current_call()
    except LookupError:
        return "work"
    if call.member_id == "planner":
        return "roster" if request.output_schema else "prompt"
    if call.role == "lead":
        return "lead" if call.output_schema else "output"
    return "review" if call.role == "reviewer" else "work"


def search(query: str) -> str:
    """Search the web."""
    return f"found {query}"


PAIR = roster(agent("writer", "finder"), agent("finder"))
