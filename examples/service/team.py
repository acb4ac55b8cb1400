"""The tenants and the team: the part to replace with your own."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    SQLiteStore,
    TeamMemberOptions,
    TeamRunner,
    current_call,
    tool,
)


@dataclass(frozen=True)
class Tenant:
    name: str
    token: str = field(repr=False)
    notes: str


_listed = [Tenant(**each) for each in json.loads(Path("tenants.json").read_bytes())]
TENANTS = {tenant.name: tenant for tenant in _listed}
# Two tenants with one name, or one token, would get each other's runs.
if len({tenant.token for tenant in TENANTS.values()}) < len(_listed):
    raise SystemExit("give each tenant in tenants.json a name and a token of its own")


@tool
async def read_notes() -> str:
    """Read the customer's notes."""
    # The tenant comes from the run, so a model has no way to ask for another's.
    tenant: Tenant = current_call().context
    return tenant.notes


agent = Agent(os.environ["TEAMRUNNER_MODEL"], tools=[read_notes])
store = SQLiteStore("data/runs.db")
runner = TeamRunner.with_agent(
    AgentTeam("service"), agent, store=store, budget=Budget(max_total_tokens=500_000)
)
runner.add_lead("lead")
runner.add_worker("worker", TeamMemberOptions(concurrency=4))
runner.add_reviewer("reviewer")
