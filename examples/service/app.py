"""A service for many tenants, of which any number of replicas may run. See docs/services.md."""

import json
import os
from contextlib import asynccontextmanager
from hashlib import sha256
from pathlib import Path

from fastapi import FastAPI, Request

import teamrunner as tr
from teamrunner.integrations import web

TENANTS = json.loads(Path("tenants.json").read_bytes())  # by the SHA-256 of their tokens


async def refund(order: str, cents: int) -> str:
    """Pay a customer back."""
    tenant = tr.current_call().context  # It comes from the run, so a model cannot name another.
    print(f"{tenant} refunds {cents} cents for {order!r}", flush=True)
    return "Refunded"


async def authenticate(request: Request) -> str | None:
    token = request.headers.get("authorization", "").removeprefix("Bearer ")
    return TENANTS.get(sha256(token.encode()).hexdigest(), {}).get("name")


model, rules = os.environ["TEAMRUNNER_MODEL"], tr.Permissions(ask=["refund"])
agent = tr.Agent(model, tools=[refund], permissions=rules, approver=tr.ask_later)
lease = float(os.environ.get("LEASE_SECONDS", "30"))
store = tr.PostgresStore(os.environ["DATABASE_URL"], lease_seconds=lease)
team = web.app(tr.TeamRunner.create(agent, store=store), authenticate=authenticate)


@asynccontextmanager
async def lifespan(app: FastAPI):
    for tenant in TENANTS.values():
        await store.set_budget(tenant["name"], tr.Budget(**tenant["budget"]))
    async with agent, team.lifespan():
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/team", team)
