"""A Pydantic AI agent as a worker, with a built-in lead and reviewer."""

import asyncio

import pydantic_ai

from teamrunner import Agent, AgentTeam, TeamRole, TeamRunner
from teamrunner.integrations.pydantic_ai import PydanticAIExecutor

writer = pydantic_ai.Agent("openai:gpt-5.4-mini", instructions="Write plainly.")

runner = TeamRunner.with_agent(AgentTeam("writing"), Agent("openai/gpt-5.4-mini"))
runner.add_lead("lead")
runner.add_reviewer("reviewer")
runner.team.add_member("writer", TeamRole.WORKER, concurrency=4)
runner.bind_session("writer", PydanticAIExecutor(writer))

result = asyncio.run(runner.run_until_done("Write a short guide to sourdough."))
print(result.output, result.usage)
