"""A team restocks a shop through tools of your own, and an approver guards the one that spends.

Name a model in TEAMRUNNER_MODEL, and set its key.
"""

import asyncio
import os
from typing import Annotated

from pydantic import Field

from teamrunner import (
    Agent,
    AgentDefinition,
    AgentRegistry,
    AgentTeam,
    ApprovalRequest,
    Permissions,
    TeamRunner,
    ToolError,
    current_call,
    tool,
)

MODEL = os.environ["TEAMRUNNER_MODEL"]
MOST_IN_ONE_ORDER = 100


class Shop:
    def __init__(self) -> None:
        self.stock = {"bolt": 120, "nut": 4, "washer": 35}
        self.orders: list[str] = []

    @tool
    async def list_stock(self) -> dict[str, int]:
        """Count each part, with those that are on order."""
        return self.stock

    @tool
    async def order(self, part: str, count: Annotated[int, Field(ge=1)]) -> str:
        """Order more of a part.

        Args:
            part: Its name, as list_stock gives it.
            count: How many to add.
        """
        if part not in self.stock:
            raise ToolError(f"no such part; choose from {sorted(self.stock)}")
        self.stock[part] += count
        self.orders.append(f"{count} x {part}, by {current_call().member_id}")
        return f"ordered; there will be {self.stock[part]}"


async def approver(request: ApprovalRequest) -> bool:
    """A real one might ask a person. The arguments are as the model wrote them."""
    return int(request.arguments["count"]) <= MOST_IN_ONE_ORDER


async def main() -> None:
    shop = Shop()
    agent = Agent(MODEL, tools=[shop], permissions=Permissions(ask=["order"]), approver=approver)
    registry = AgentRegistry()
    registry.register(
        AgentDefinition(
            "auditor", prompt="Look at the stock before you judge.", tools=["list_stock"]
        )
    )

    runner = TeamRunner.with_agent(AgentTeam("shop"), agent, None, registry)
    runner.add_lead("lead")
    runner.add_worker("worker")
    runner.add_reviewer("auditor")
    result = await runner.run_until_done("Order just enough to have at least 50 of every part.")

    print(result.output, *shop.orders, result.stop_reason, sep="\n")
    if not result.success:
        raise SystemExit(result.error or "The auditor did not approve the work.")


if __name__ == "__main__":
    asyncio.run(main())
