"""A Pydantic AI agent with a team as its tool."""

import asyncio

import pydantic_ai

from teamrunner import Agent, AgentTeam, TeamRunner

team = TeamRunner.with_agent(AgentTeam("writing"), Agent("openai/gpt-5.4-mini"))
team.add_lead("lead")
team.add_worker("worker")
team.add_reviewer("reviewer")
write = team.as_tool("write", "Have a team write a text and check it.")

agent = pydantic_ai.Agent("openai:gpt-5.4-mini", tools=[write])
print(asyncio.run(agent.run("Get me a short guide to sourdough.")).output)
