"""Three agent frameworks behind one face, so that each passes the same tests.

They take seconds to import, so each is imported only by a test that uses it.
"""

from tests.support.model_server import Reply
from tests.support.teams import runner_of

MODEL = "gpt-5.4-mini"
LOOK = Reply(tool_calls=[("look", {})])


async def look() -> str:
    """Look around."""
    return "nothing new"


async def run(executor, tasks=("a",), **options):
    """Give the executor one attempt at each task."""
    runner = runner_of(executor, max_rounds=1)
    return await runner.run_until_done("goal", tasks=tasks, **options)


class LangGraph:
    def __init__(self, client):
        from teamrunner.integrations.langgraph import LangGraphExecutor

        self.client, self.executor = client, LangGraphExecutor

    def model(self, name=MODEL):
        from langchain_openai import ChatOpenAI

        completions = self.client.chat.completions
        return ChatOpenAI(model=name, root_async_client=self.client, async_client=completions)

    def agent(self, *tools, model=MODEL, output_type=None):
        from langchain.agents import create_agent
        from langchain.agents.structured_output import ProviderStrategy

        shape = output_type and ProviderStrategy(output_type)
        return create_agent(self.model(model), tools, response_format=shape)

    async def ask(self, agent, prompt):
        return (await agent.ainvoke({"messages": prompt}))["messages"][-1].text

    def context_tool(self):
        from langgraph.runtime import get_runtime

        async def look() -> str:
            """Name the tenant."""
            return get_runtime().context.name

        return look

    def gated(self, function):
        from langgraph.types import interrupt

        async def look() -> str:
            """Ask first."""
            return interrupt("May I?") and await function()

        return look


class PydanticAI:
    def __init__(self, client):
        from teamrunner.integrations.pydantic_ai import PydanticAIExecutor

        self.client, self.executor = client, PydanticAIExecutor

    def agent(self, *tools, model=MODEL, output_type=None):
        from pydantic_ai import Agent, DeferredToolRequests, NativeOutput
        from pydantic_ai.models.openai import OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        model = OpenAIResponsesModel(model, provider=OpenAIProvider(openai_client=self.client))
        shape = NativeOutput(output_type) if output_type else [str, DeferredToolRequests]
        return Agent(model, tools=tools, output_type=shape)

    async def ask(self, agent, prompt):
        return (await agent.run(prompt)).output

    def context_tool(self):
        from pydantic_ai import RunContext

        async def look(context: RunContext[object]) -> str:
            return context.deps.name

        return look

    def gated(self, function):
        from pydantic_ai import Tool

        return Tool(function, requires_approval=True)


class OpenAIAgents:
    def __init__(self, client):
        import agents

        from teamrunner.integrations.openai_agents import OpenAIAgentsExecutor

        # Its one default processor uploads traces.
        agents.set_trace_processors([])
        self.client, self.executor = client, OpenAIAgentsExecutor

    def agent(self, *tools, model=MODEL, output_type=None):
        from agents import Agent, OpenAIResponsesModel, function_tool

        tools = [
            function_tool(tool, failure_error_function=None) if callable(tool) else tool
            for tool in tools
        ]
        model = OpenAIResponsesModel(model, self.client)
        return Agent("agent", model=model, tools=tools, output_type=output_type)

    async def ask(self, agent, prompt):
        from agents import Runner

        return (await Runner.run(agent, prompt)).final_output

    def context_tool(self):
        from agents import RunContextWrapper

        async def look(context: RunContextWrapper[object]) -> str:
            return context.context.name

        return look

    def gated(self, function):
        from agents import function_tool

        return function_tool(function, needs_approval=True)


FRAMEWORKS = {"langgraph": LangGraph, "pydantic_ai": PydanticAI, "openai_agents": OpenAIAgents}
