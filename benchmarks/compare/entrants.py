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


@dataclass(frozen=True, slots=True)
class Team:
    """A product's default team, for T(N).

    Attributes:
        lacks: What it does not do, as it is driven here.
        reviews: Whether each result gets a verdict. Only then is a task first done wrongly.
        queues: Whether it takes all tasks from one reply, and itself keeps four at work.
        most_tasks: The largest goal that it is given.
    """

    name: str
    environment: str
    package: str
    module: str
    lacks: str
    reviews: bool = False
    queues: bool = False
    most_tasks: int = 200


OUR_TEAM = Team(OURS.name, "teamrunner", "teamrunner", "team_ours", "", reviews=True, queues=True)
PEER_TEAMS = (
    Team("LangGraph", "supervisor", "langgraph", "team_langgraph", "Review, journal", queues=True),
    Team("Agno", "agno", "agno", "team_agno", "Review, journal, a queue of tasks"),
    # Its manager stops after 25 replies.
    Team(
        "CrewAI",
        "crewai",
        "crewai",
        "team_crewai",
        "Review, journal, a queue of tasks",
        most_tasks=64,
    ),
    # Every member is sent every tool result, so 30 tasks overflow the model's context.
    Team(
        "Microsoft Agent Framework",
        "magentic",
        "agent_framework_core",
        "team_magentic",
        "Review, journal, parallel work, streaming of the manager's replies",
        most_tasks=16,
    ),
)
TEAMS = (OUR_TEAM, *PEER_TEAMS)
