"""The model calls that turn a task into a plan."""

from dataclasses import replace
from typing import Any

from teamrunner.agents.agent import Agent
from teamrunner.agents.model_call import call_model
from teamrunner.autoteam import prompts
from teamrunner.autoteam.fitting import Offer, fitted
from teamrunner.autoteam.graph import DependencyCycle
from teamrunner.autoteam.plan import GeneratedAgentConfig, TeamPlan
from teamrunner.autoteam.replies import read_roster, read_system_prompt
from teamrunner.calls.executor import BuiltinExecutor, Opened, Resources
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core.budget import Budget
from teamrunner.core.errors import BudgetExhausted, FatalError, PlanError, TeamConfigError, describe
from teamrunner.core.limits import TRIES
from teamrunner.core.replies import UnusableReply
from teamrunner.core.roster import TeamConfig, TeamRole
from teamrunner.core.team import AgentTeam
from teamrunner.core.text import cut, quote
from teamrunner.core.usage import NO_USAGE
from teamrunner.llm.protocol import LLMResponse, Message
from teamrunner.runner.runner import TeamRunner

_MAX_REFUSAL_CHARS = 500


class Planner(BuiltinExecutor):
    """Plans one team. It works as a run of one task, so the engine meters and caps its calls."""

    def __init__(self, task: str, agent: Agent, offer: Offer, temperature: float | None) -> None:
        self.usage = NO_USAGE
        self._task = task
        self._clients = agent._clients
        self._request = replace(agent._request, temperature=temperature)
        self._offer = offer
        self._plan: TeamPlan | None = None
        self._failure: Exception | None = None
        self._unwritten: dict[str, str] = {}

    async def plan(self, budget: Budget | None) -> TeamPlan:
        """Return the plan, or raise `PlanError` or whatever the model's client raised."""
        team = AgentTeam("planning", TeamConfig(max_rounds=1, call_timeout=None))
        runner = TeamRunner(team, budget=budget)
        runner.bind_session(team.add_member("planner", TeamRole.WORKER).id, self)
        run = None
        try:
            async with runner.stream("Plan a team", tasks=["Plan a team"]) as run:
                async for _ in run:
                    pass
        finally:
            if run:
                self.usage = run.result.usage
        if self._failure:
            raise self._failure
        if (plan := self._plan) is None:
            raise PlanError("the budget was spent before there was a roster; raise it")
        for agent in plan.agents:
            if not agent.system_prompt:
                agent.system_prompt = prompts.plain_system_prompt(agent)
                why = self._unwritten.get(agent.id, "the budget was spent")
                plan._warnings += (f"{quote(agent.id)} has a plain prompt: {why}",)
        return plan

    async def _open(self, resources: Resources) -> Opened:
        await self._clients.open(self._clients.default, resources)
        return Opened(self._work, models=(self._clients.default,))

    async def _work(self, _: str) -> str:
        try:
            self._plan = await self._decompose()
            async with plain_task_group() as group:
                for agent in self._plan.agents:
                    if not agent.system_prompt:
                        group.start_soon(self._write_prompt, agent)
        except BudgetExhausted:
            raise
        except Exception as error:
            # The engine would keep only its text, and callers catch it by its class.
            self._failure = error
        return "planned"

    async def _decompose(self) -> TeamPlan:
        prompt, in_stages = prompts.roster(self._task, self._offer, in_stages=False), False
        for _ in range(TRIES):
            schema = prompts.roster_schema(self._offer, in_stages=in_stages)
            response = await self._ask(prompt, schema)
            try:
                draft = read_roster(_whole(response), self._task)
                plan = fitted(draft, self._offer)
            except (UnusableReply, TeamConfigError) as error:
                reason = str(error)
                # A small model that is told of its cycle only writes it again.
                in_stages = in_stages or isinstance(error, DependencyCycle)
                again = prompts.roster(self._task, self._offer, in_stages=in_stages)
                prompt = prompts.correction(again, response.message.text, reason)
            else:
                plan._warnings = draft.warnings + plan.warnings
                return plan
        raise PlanError(f"the model gave no usable roster in {TRIES} tries: {reason}")

    async def _write_prompt(self, agent: GeneratedAgentConfig) -> None:
        """The roster is paid for, so only a failure that would stop the team as well is raised."""
        try:
            response = await self._ask(prompts.system_prompt(agent), None)
            agent.system_prompt = read_system_prompt(_whole(response))
        except BudgetExhausted:
            pass
        except FatalError:
            raise
        except UnusableReply as error:
            self._unwritten[agent.id] = str(error)
        except Exception as error:
            self._unwritten[agent.id] = describe(error)

    async def _ask(self, prompt: str, schema: dict[str, Any] | None) -> LLMResponse:
        request = replace(self._request, messages=[Message("user", prompt)], output_schema=schema)
        return await call_model(self._clients.default, request)


def _whole(response: LLMResponse) -> str:
    text = response.message.text
    if response.stop == "refusal":
        raise UnusableReply(f"the model refused: {cut(text, _MAX_REFUSAL_CHARS)}".rstrip(": "))
    if response.stop != "end":
        raise UnusableReply("the reply was cut off; keep it shorter")
    return text
