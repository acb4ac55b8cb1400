"""The same members in each of the three formations, and then a generated team in its own.

Name a model in TEAMRUNNER_MODEL, and set its key.
"""

import os

import anyio

from teamrunner import Agent, AgentDefinition, AutoTeamBuilder, Team, TeamFormation, TeamRole

MODEL = os.environ["TEAMRUNNER_MODEL"]
TASK = "Describe a folding bicycle in two sentences."
MEMBERS = [
    AgentDefinition("editor", "Plans and polishes copy", "You are a careful editor."),
    AgentDefinition("engineer", "States the technical facts", "You are a precise engineer."),
    AgentDefinition("copywriter", "Makes text appealing", "You are a lively copywriter."),
]


async def show(team: Team) -> None:
    async with team:
        outcome = await team.execute(TASK)
    print(f"--- {team.formation}: {', '.join(outcome.member_results)}\n{outcome.output}\n")


async def main() -> None:
    agent = Agent(MODEL)
    for formation in TeamFormation:
        builder = Team.builder().mission("Write honest product copy.").formation(formation)
        for definition in MEMBERS:
            builder.member(agent.session_for_agent(None, definition))
        await show(builder.build())

    built = await AutoTeamBuilder.create().llm(agent).build(TASK)
    plan = built.plan
    builder = Team.builder().name(plan.team_name).mission(plan.task_description)
    for member in built.agents:
        builder.member(member, TeamRole.MEMBER)
    await show(builder.formation(plan.suggested_formation).build())


if __name__ == "__main__":
    anyio.run(main)
