"""Who is compared."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Entrant:
    """`imports` is the least that gives an agent which can call an OpenAI model."""

    name: str
    environment: str
    package: str
    module: str
    imports: str


OURS = Entrant(
    "teamrunner", "teamrunner", "teamrunner", "ours", "from teamrunner import TeamRunner, Agent"
)
CREWAI = Entrant(
    "CrewAI", "crewai", "crewai", "on_crewai", "from crewai import LLM, Agent, Crew, Task"
)
PEERS = (
    Entrant(
        "Agno",
        "agno",
        "agno",
        "on_agno",
        "from agno.agent import Agent; from agno.models.openai import OpenAIChat",
    ),
    Entrant(
        "Microsoft Agent Framework",
        "agent-framework",
        "agent_framework_core",
        "on_agent_framework",
        "from agent_framework import Agent; "
        "from agent_framework.openai import OpenAIChatCompletionClient",
    ),
    Entrant(
        "OpenAI Agents SDK",
        "openai-agents",
        "openai_agents",
        "on_openai_agents",
        "from agents import Agent, Runner",
    ),
    Entrant(
        "LangGraph",
        "langgraph",
        "langgraph",
        "on_langgraph",
        "from langgraph.graph import StateGraph; from langchain_openai import ChatOpenAI",
    ),
    Entrant(
        "Pydantic AI",
        "pydantic-ai",
        "pydantic_ai_slim",
        "on_pydantic_ai",
        "from pydantic_ai import Agent; from pydantic_ai.models.openai import OpenAIChatModel",
    ),
    CREWAI,
)
# The httpx floors run in our environment, so that they have the same httpx as we do.
FLOOR = Entrant("By hand: the floor, httpx", "teamrunner", "httpx", "httpx_slots", "import httpx")
BY_HAND = (
    FLOOR,
    Entrant("By hand: one client, httpx", "teamrunner", "httpx", "httpx_shared", "import httpx"),
    Entrant("By hand: aiohttp", "aiohttp", "aiohttp", "on_aiohttp", "import aiohttp"),
)
ENTRANTS = (OURS, *PEERS, *BY_HAND)
