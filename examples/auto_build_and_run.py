"""From one sentence to a reviewed result: a model designs the team, and the team does the task.

Name a model in TEAMRUNNER_MODEL, and set its key.
"""

import os

import anyio

from teamrunner import AutoTeamBuilder, Budget, TeamConfig

MODEL = os.environ["TEAMRUNNER_MODEL"]
TASK = "Look up what our tent and stove cost, then write a short advert for the two as a set."
PRICES = {"tent": 180, "stove": 45}


def price_of(product: str) -> str:
    """Give the price of a product in our shop."""
    price = PRICES.get(product.lower())
    return f"${price}" if price else f"We sell only: {', '.join(PRICES)}"


async def main() -> None:
    built = await AutoTeamBuilder.create().llm(MODEL).tools(price_of).max_agents(3).build(TASK)
    for agent in built.plan.agents:
        print(f"{agent.id}: {agent.role} (tools: {', '.join(agent.tool_names) or 'none'})")

    runner = built.runner(TeamConfig(synthesize=True), budget=Budget(max_calls=40))
    result = await runner.run_until_done(TASK)
    print(f"\n{result.output}\n")
    print(f"{result.stop_reason}, in {(built.usage + result.usage).total_tokens:,} tokens")


if __name__ == "__main__":
    anyio.run(main)
