"""Look at a roster before any agent exists, change it, and keep it for other tasks.

The first run writes notes-team.yaml in the current folder. Later runs read that file, with
whatever you have changed in it, and pay for no planning. Name a model in TEAMRUNNER_MODEL.
"""

import os
from pathlib import Path

import anyio

from teamrunner import AutoTeamBuilder, GeneratedAgentConfig, TeamPlan

MODEL = os.environ["TEAMRUNNER_MODEL"]
SAVED = Path("notes-team.yaml")


async def design(builder: AutoTeamBuilder) -> TeamPlan:
    plan = await builder.plan("Write release notes from a list of changes.")
    print(f"{plan.team_name}: {plan.reasoning}")
    for agent in plan.agents:
        print(f"  {agent.id}: {agent.role}; needs {plan.dependencies.get(agent.id, 'nobody')}")
    print(f"formation: {plan.suggested_formation}")

    plan.dependencies["our-translator"] = [agent.id for agent in plan.agents]
    plan.agents.append(GeneratedAgentConfig(id="our-translator", role="Translates into French"))
    return plan


async def main() -> None:
    builder = AutoTeamBuilder.create().llm(MODEL)
    if not await anyio.Path(SAVED).exists():
        (await design(builder)).save(SAVED)

    built = await builder.build(TeamPlan.load(SAVED))
    task = "Write release notes, in English and French, for: faster start-up; a dark theme."
    print((await built.runner().run_until_done(task)).output)


if __name__ == "__main__":
    anyio.run(main)
