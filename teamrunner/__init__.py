"""Run a team of LLM agents: a lead plans, workers work at once, a reviewer checks each result."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from teamrunner.agents.acp import ACPExecutor as ACPExecutor
    from teamrunner.agents.agent import Agent as Agent
    from teamrunner.agents.agent import AgentSession as AgentSession
    from teamrunner.agents.coding import coding_agent as coding_agent
    from teamrunner.agents.command import CommandExecutor as CommandExecutor
    from teamrunner.agents.definition import AgentDefinition as AgentDefinition
    from teamrunner.agents.mcp_file import load_mcp_servers as load_mcp_servers
    from teamrunner.agents.options import PromptSlots as PromptSlots
    from teamrunner.agents.options import TeamMemberOptions as TeamMemberOptions
    from teamrunner.agents.registry import AgentRegistry as AgentRegistry
    from teamrunner.agents.registry import LoadReport as LoadReport
    from teamrunner.autoteam.builder import AgentGroup as AgentGroup
    from teamrunner.autoteam.builder import AutoTeamBuilder as AutoTeamBuilder
    from teamrunner.autoteam.plan import GeneratedAgentConfig as GeneratedAgentConfig
    from teamrunner.autoteam.plan import TeamFormation as TeamFormation
    from teamrunner.autoteam.plan import TeamPlan as TeamPlan
    from teamrunner.autoteam.plan import TopologySelector as TopologySelector
    from teamrunner.autoteam.team import Team as Team
    from teamrunner.autoteam.team import TeamResult as TeamResult
    from teamrunner.autoteam.team_file import load_team as load_team
    from teamrunner.calls.call import Call as Call
    from teamrunner.calls.call import current_call as current_call
    from teamrunner.calls.executor import AgentExecutor as AgentExecutor
    from teamrunner.calls.questions import ask_later as ask_later
    from teamrunner.checks.command import CommandCheck as CommandCheck
    from teamrunner.core.budget import Budget as Budget
    from teamrunner.core.content import Attachment as Attachment
    from teamrunner.core.errors import BoardError as BoardError
    from teamrunner.core.errors import FatalError as FatalError
    from teamrunner.core.errors import InboxError as InboxError
    from teamrunner.core.errors import LLMError as LLMError
    from teamrunner.core.errors import OutputError as OutputError
    from teamrunner.core.errors import PlanError as PlanError
    from teamrunner.core.errors import PlanRefused as PlanRefused
    from teamrunner.core.errors import RunBusyError as RunBusyError
    from teamrunner.core.errors import TaskBlocked as TaskBlocked
    from teamrunner.core.errors import TeamConfigError as TeamConfigError
    from teamrunner.core.errors import TeamRunnerError as TeamRunnerError
    from teamrunner.core.errors import UnfinishedError as UnfinishedError
    from teamrunner.core.events import Event as Event
    from teamrunner.core.questions import Question as Question
    from teamrunner.core.result import TeamRunResult as TeamRunResult
    from teamrunner.core.roster import TeamConfig as TeamConfig
    from teamrunner.core.roster import TeamMember as TeamMember
    from teamrunner.core.roster import TeamRole as TeamRole
    from teamrunner.core.tasks import Attempt as Attempt
    from teamrunner.core.tasks import Candidate as Candidate
    from teamrunner.core.tasks import CheckResult as CheckResult
    from teamrunner.core.tasks import PlannedTask as PlannedTask
    from teamrunner.core.tasks import TaskStatus as TaskStatus
    from teamrunner.core.tasks import TeamTask as TeamTask
    from teamrunner.core.tasks import ToolUse as ToolUse
    from teamrunner.core.tasks import Verdict as Verdict
    from teamrunner.core.team import AgentTeam as AgentTeam
    from teamrunner.core.team import TeamTaskBoard as TeamTaskBoard
    from teamrunner.core.tool_schema import ToolSchema as ToolSchema
    from teamrunner.core.usage import Usage as Usage
    from teamrunner.llm.client import llm_client as llm_client
    from teamrunner.llm.prices import Price as Price
    from teamrunner.llm.protocol import BadRequestError as BadRequestError
    from teamrunner.llm.protocol import ContextOverflowError as ContextOverflowError
    from teamrunner.llm.protocol import FatalLLMError as FatalLLMError
    from teamrunner.llm.protocol import LLMClient as LLMClient
    from teamrunner.llm.protocol import LLMRequest as LLMRequest
    from teamrunner.llm.protocol import LLMResponse as LLMResponse
    from teamrunner.llm.protocol import Message as Message
    from teamrunner.llm.protocol import OutageError as OutageError
    from teamrunner.llm.protocol import RefusalError as RefusalError
    from teamrunner.llm.protocol import ToolCall as ToolCall
    from teamrunner.llm.protocol import WebSearch as WebSearch
    from teamrunner.runner.candidates import Consensus as Consensus
    from teamrunner.runner.run import TeamRun as TeamRun
    from teamrunner.runner.runner import TeamRunner as TeamRunner
    from teamrunner.store.accounts import AccountInfo as AccountInfo
    from teamrunner.store.accounts import Spend as Spend
    from teamrunner.store.blobs import BlobStore as BlobStore
    from teamrunner.store.following import EventPage as EventPage
    from teamrunner.store.listing import RunInfo as RunInfo
    from teamrunner.store.listing import RunQuery as RunQuery
    from teamrunner.store.postgres import PostgresStore as PostgresStore
    from teamrunner.store.protocol import InboxMessage as InboxMessage
    from teamrunner.store.protocol import Journal as Journal
    from teamrunner.store.protocol import Store as Store
    from teamrunner.store.protocol import StoreError as StoreError
    from teamrunner.store.protocol import UnknownRunError as UnknownRunError
    from teamrunner.store.sqlite import SQLiteStore as SQLiteStore
    from teamrunner.tools.mcp import MCPServer as MCPServer
    from teamrunner.tools.permissions import ApprovalRequest as ApprovalRequest
    from teamrunner.tools.permissions import Permissions as Permissions
    from teamrunner.tools.tool import Tool as Tool
    from teamrunner.tools.tool import ToolError as ToolError
    from teamrunner.tools.tool import tool as tool
    from teamrunner.workspace.git.isolation import GitWorktrees as GitWorktrees
    from teamrunner.workspace.git.isolation import InPlace as InPlace
    from teamrunner.workspace.git.isolation import PrivateCopies as PrivateCopies

# Each name is imported when it is first used, so that the engine alone stays light.
_HOMES = {
    "Agent": "agents.agent",
    "AgentSession": "agents.agent",
    "CommandExecutor": "agents.command",
    "ACPExecutor": "agents.acp",
    "coding_agent": "agents.coding",
    "AgentDefinition": "agents.definition",
    "PromptSlots": "agents.options",
    "TeamMemberOptions": "agents.options",
    "AgentRegistry": "agents.registry",
    "LoadReport": "agents.registry",
    "AgentGroup": "autoteam.builder",
    "AutoTeamBuilder": "autoteam.builder",
    "GeneratedAgentConfig": "autoteam.plan",
    "TeamFormation": "autoteam.plan",
    "TeamPlan": "autoteam.plan",
    "TopologySelector": "autoteam.plan",
    "Team": "autoteam.team",
    "TeamResult": "autoteam.team",
    "load_team": "autoteam.team_file",
    "Call": "calls.call",
    "current_call": "calls.call",
    "ask_later": "calls.questions",
    "AgentExecutor": "calls.executor",
    "CommandCheck": "checks.command",
    "Budget": "core.budget",
    "Attachment": "core.content",
    "BoardError": "core.errors",
    "FatalError": "core.errors",
    "LLMError": "core.errors",
    "OutputError": "core.errors",
    "PlanError": "core.errors",
    "PlanRefused": "core.errors",
    "InboxError": "core.errors",
    "Question": "core.questions",
    "TeamConfigError": "core.errors",
    "TeamRunnerError": "core.errors",
    "TaskBlocked": "core.errors",
    "UnfinishedError": "core.errors",
    "Event": "core.events",
    "TeamRunResult": "core.result",
    "TeamConfig": "core.roster",
    "TeamMember": "core.roster",
    "TeamRole": "core.roster",
    "Attempt": "core.tasks",
    "Candidate": "core.tasks",
    "CheckResult": "core.tasks",
    "PlannedTask": "core.tasks",
    "TaskStatus": "core.tasks",
    "TeamTask": "core.tasks",
    "ToolUse": "core.tasks",
    "Verdict": "core.tasks",
    "AgentTeam": "core.team",
    "TeamTaskBoard": "core.team",
    "ToolSchema": "core.tool_schema",
    "Usage": "core.usage",
    "llm_client": "llm.client",
    "Price": "llm.prices",
    "BadRequestError": "llm.protocol",
    "ContextOverflowError": "llm.protocol",
    "FatalLLMError": "llm.protocol",
    "LLMClient": "llm.protocol",
    "LLMRequest": "llm.protocol",
    "LLMResponse": "llm.protocol",
    "WebSearch": "llm.protocol",
    "Message": "llm.protocol",
    "OutageError": "llm.protocol",
    "RefusalError": "llm.protocol",
    "ToolCall": "llm.protocol",
    "TeamRun": "runner.run",
    "Consensus": "runner.candidates",
    "TeamRunner": "runner.runner",
    "AccountInfo": "store.accounts",
    "Spend": "store.accounts",
    "BlobStore": "store.blobs",
    "EventPage": "store.following",
    "RunInfo": "store.listing",
    "RunQuery": "store.listing",
    "PostgresStore": "store.postgres",
    "InboxMessage": "store.protocol",
    "Journal": "store.protocol",
    "RunBusyError": "core.errors",
    "Store": "store.protocol",
    "StoreError": "store.protocol",
    "UnknownRunError": "store.protocol",
    "SQLiteStore": "store.sqlite",
    "MCPServer": "tools.mcp",
    "load_mcp_servers": "agents.mcp_file",
    "ApprovalRequest": "tools.permissions",
    "Permissions": "tools.permissions",
    "Tool": "tools.tool",
    "ToolError": "tools.tool",
    "tool": "tools.tool",
    "GitWorktrees": "workspace.git.isolation",
    "InPlace": "workspace.git.isolation",
    "PrivateCopies": "workspace.git.isolation",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
