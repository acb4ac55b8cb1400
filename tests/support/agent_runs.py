"""Short ways to run built-in agents against the mock model server."""

import json

from teamrunner import Agent, AgentDefinition, AgentTeam, TeamConfig, TeamRunner
from tests.support.model_calls import KEY
from tests.support.model_server import Reply

APPROVAL = json.dumps({"feedback": "Good.", "approved": True})
REJECTION = json.dumps({"feedback": "Try again.", "approved": False})


def agent_for(server, model="openai/mock", **options):
    return Agent(model, base_url=server.url, **{"api_key": KEY, **options})


def session_for(server, workspace=None, member=None, *, max_steps=None, **options):
    definition = AgentDefinition("worker", prompt="Work.", max_steps=max_steps)
    return agent_for(server, **options).session_for_agent(workspace, definition, member)


def runner_for(agent, workspace=None, member=None, registry=None, *, name="worker", **config):
    """A runner with one worker."""
    team = AgentTeam("team", TeamConfig(**config))
    runner = TeamRunner.with_agent(team, agent, workspace, registry)
    runner.add_worker(name, member)
    return runner


async def run_tasks(runner, *tasks, **options):
    """Return the result and the events."""
    events = []
    tasks = list(tasks or ["Do it"])
    result = await runner.run_until_done("The goal", tasks=tasks, on_event=events.append, **options)
    return result, events


def calling(*calls):
    """A model that makes these calls in one turn, and then answers with their results."""
    return lambda request: "|".join(request.tool_results) or Reply(tool_calls=calls)
