"""An agent of the OpenAI Agents SDK with a team as its tool."""

import asyncio

import agents

from teamrunner import Agent, AgentTeam, TeamRunner

team = TeamRunner.with_agent(AgentTeam("writing"), Agent("openai/gpt-5.4-mini"))
team.add_lead("lead")
team.add_worker("worker")
team.add_reviewer("reviewer")
write = team.as_tool("write", "Have a team write a text and check it.")

agent = agents.Agent("assistant", model="gpt-5.4-mini", tools=[agents.function_tool(write)])
result = asyncio.run(agents.Runner.run(agent, "Get me a short guide to sourdough."))
print(result.final_output)
