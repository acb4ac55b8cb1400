"""An agent of the OpenAI Agents SDK as a worker, with a built-in lead and reviewer."""

import asyncio

import agents

from teamrunner import Agent, AgentTeam, TeamRole, TeamRunner
from teamrunner.integrations.openai_agents import OpenAIAgentsExecutor

writer = agents.Agent("writer", instructions="Write plainly.", model="gpt-5.4-mini")

runner = TeamRunner.with_agent(AgentTeam("writing"), Agent("openai/gpt-5.4-mini"))
runner.add_lead("lead")
runner.add_reviewer("reviewer")
runner.team.add_member("writer", TeamRole.WORKER, concurrency=4)
runner.bind_session("writer", OpenAIAgentsExecutor(writer))

result = asyncio.run(runner.run_until_done("Write a short guide to sourdough."))
print(result.output, result.usage)
