"""The program that the stored recording is of. That file is never recorded again.

It meets every field of the format, and every kind of place where teamrunner's own words reach a
model, so new wording that a replay would take for the user's fails here first.
"""

from dataclasses import dataclass, field

import httpx

from teamrunner import (
    Agent,
    AgentDefinition,
    AgentTeam,
    AutoTeamBuilder,
    Budget,
    PromptSlots,
    Team,
    TeamConfig,
    TeamMemberOptions,
    TeamRunner,
    ToolError,
    Verdict,
    current_call,
    llm_client,
)
from teamrunner.testing import ScriptedModel
from tests.support.model_calls import KEY, PRICE
from tests.support.teams import hang, runner_of


@dataclass
class Program:
    """The first six differed while it was recorded. The rest is what a user might change."""

    model: object = field(default_factory=lambda: ScriptedModel("unused"))
    judge: object = hang
    finder: object = hang
    provider: object = hang
    spender: object = hang
    # A replay plays a time-out without waiting for it.
    seconds: float = 600

    prompt: str = "Be brief."
    guidelines: str = "No lists."
    question: str = "Hello"
    tool_description: str = "Count the stock."
    stock: str = "12"
    goal: str = "Take stock"
    acceptance: str = "It rhymes"
    subject: str = "Write about bees"
    temperature: float = 0.5

    async def run(self, folder):
        first = await self.alone(), await self.led(folder), await self.cut()
        return *first, await self.metered(), await self.designed()

    async def alone(self):
        async def stock() -> str:
            return self.stock

        stock.__doc__ = self.tool_description
        slots = PromptSlots(guidelines=self.guidelines, response_style="Plain.")
        session = Agent(self.model, tools=[stock], temperature=self.temperature).session_for_agent(
            None,
            AgentDefinition("alone", prompt=self.prompt, max_steps=5),
            TeamMemberOptions(prompt_slots=slots),
        )
        return await session.execute(self.question)

    async def led(self, folder):
        async def clock() -> str:
            """Tell the time."""
            current_call().report_usage(cost_usd=0.5)
            raise ToolError("it has stopped")

        async def ring() -> None:
            """Ring the bell."""

        async def has_notes(task, workspace):
            return Verdict((workspace / "notes.txt").exists(), "Write notes.txt")

        search = runner_of(self.finder).as_tool("search")
        agent = Agent(self.model, tools=[search, clock, ring])
        team = AgentTeam("old", TeamConfig(max_rounds=5, synthesize=True))
        runner = TeamRunner.with_agent(team, agent, folder, checks=[has_notes])
        runner.add_lead("lead")
        runner.add_worker("worker")
        team.add_member("judge", "reviewer", timeout=self.seconds)
        runner.bind_session("judge", self.judge)
        return await runner.run_until_done(self.goal)

    async def cut(self):
        session = Agent(self.model).session_for_agent(None, AgentDefinition("poet"))

        async def poet(prompt):
            return await session.execute(f"{prompt}\n\nIn verse.")

        inner = runner_of({"poet": poet})
        tasks = [
            {"description": "Sing", "acceptance": self.acceptance, "assignee": "choir"},
            {"description": "Wait", "assignee": "idler"},
        ]
        runner = runner_of({"choir": inner, "idler": hang})
        return await runner.run_until_done(
            "Perform", tasks=tasks, budget=Budget(max_seconds=self.seconds)
        )

    async def metered(self):
        transport = httpx.MockTransport(self.provider)
        client = llm_client(
            "openai/mock", api_key=KEY, price=PRICE, max_concurrency=1, transport=transport
        )
        session = Agent(client).session_for_agent(None, AgentDefinition("caller"))
        runner = runner_of({"caller": session, "spender": self.spender}, concurrency=3)
        tasks = [{"description": "Spend", "assignee": "spender"}]
        tasks += [{"description": each, "assignee": "caller"} for each in ("Fail", "Go", "Queue")]
        budget = Budget(max_total_tokens=1_000_000, max_seconds=self.seconds)
        events = []
        result = await runner.run_until_done(
            "Pay", tasks=tasks, budget=budget, on_event=events.append
        )
        forfeits = [each.member_id for each in events if each.type == "usage" and each.forfeited]
        return result, forfeits

    async def designed(self):
        built = await AutoTeamBuilder.create().llm(self.model).build(self.subject)
        builder = Team.builder().mission("Inform").formation("sequential")
        for agent in built.agents:
            builder.member(agent)
        return built.plan, await builder.build().execute("Describe a hive")
