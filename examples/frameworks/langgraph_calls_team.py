"""A LangGraph agent with a team as its tool."""

import asyncio

from langchain.agents import create_agent

from teamrunner import Agent, AgentTeam, TeamRunner

team = TeamRunner.with_agent(AgentTeam("writing"), Agent("openai/gpt-5.4-mini"))
team.add_lead("lead")
team.add_worker("worker")
team.add_reviewer("reviewer")
write = team.as_tool("write", "Have a team write a text and check it.")

graph = create_agent("openai:gpt-5.4-mini", tools=[write])
state = asyncio.run(graph.ainvoke({"messages": "Get me a short guide to sourdough."}))
print(state["messages"][-1].text)
