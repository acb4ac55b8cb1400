"""A service for many tenants, of which any number of replicas may run. See docs/services.md."""

import json
import logging
import os
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import anyio
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sse_starlette import EventSourceResponse

import teamrunner as tr

TENANTS = json.loads(Path("tenants.json").read_bytes())  # by the SHA-256 of their tokens
CODES = {tr.UnknownRunError: 404, tr.InboxError: 409, tr.RunBusyError: 409, tr.TeamConfigError: 422}


async def refund(order: str, cents: int) -> str:
    """Pay a customer back."""
    tenant = tr.current_call().context  # It comes from the run, so a model cannot name another.
    print(f"{tenant} refunds {cents} cents for {order!r}", flush=True)
    return "Refunded"


model, rules = os.environ["TEAMRUNNER_MODEL"], tr.Permissions(ask=["refund"])
agent = tr.Agent(model, tools=[refund], permissions=rules, approver=tr.ask_later)
lease = float(os.environ.get("LEASE_SECONDS", "30"))
store = tr.PostgresStore(os.environ["DATABASE_URL"], lease_seconds=lease)
runner = tr.TeamRunner.create(agent, store=store)


@contextmanager
def errors_logged():
    try:
        with suppress(tr.RunBusyError):  # Another replica was quicker.
            yield
    except Exception:
        logging.exception("a run could not go on")


async def work(run_id: str, goal: str, tenant: str, reopen=False, *, task_status):
    """Start or resume a run, until it ends or waits. If it cannot open, the starter hears why."""
    options = {"account": tenant, "context": tenant, "metadata": {"tenant": tenant}}
    with ExitStack() as once_open:
        async with runner.stream(goal, run_id=run_id, reopen=reopen, **options) as run:
            once_open.enter_context(errors_logged())
            task_status.started()
            async for _ in run:
                pass


async def resume_interrupted(group):
    """Pick up each run that lost its replica, or has had an answer since it began to wait."""
    while True:
        with errors_logged():
            for run in await store.runs(status="interrupted"):
                with errors_logged():
                    await group.start(work, run.run_id, run.goal, run.metadata["tenant"])
        await anyio.sleep(1)


@asynccontextmanager
async def lifespan(app: FastAPI):
    for tenant in TENANTS.values():
        await store.set_budget(tenant["name"], tr.Budget(**tenant["budget"]))
    async with agent, anyio.create_task_group() as group:
        group.start_soon(resume_interrupted, group)
        yield {"group": group}
        group.cancel_scope.cancel()  # This leaves the runs `interrupted`, for the other replicas.


app = FastAPI(lifespan=lifespan, max_body_size=2_000_000)


@app.exception_handler(tr.TeamRunnerError)
async def refuse(request: Request, error: Exception):
    if status := CODES.get(type(error)):
        raise HTTPException(status, str(error))
    logging.error("%s", error)  # It may name the database, so the caller is not told.
    raise HTTPException(503, "try again later")


async def caller(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    if not (tenant := TENANTS.get(sha256(bearer.credentials.encode()).hexdigest())):
        raise HTTPException(401, "unknown token", {"WWW-Authenticate": "Bearer"})
    return tenant["name"]


async def callers_run(key: str, tenant: Annotated[str, Depends(caller)]) -> str:
    return f"{tenant}/{key}"  # A key holds no slash, so nobody can name another tenant's run.


Tenant, RunId = Annotated[str, Depends(caller)], Annotated[str, Depends(callers_run)]
Text = Annotated[str, Body(embed=True)]


@app.put("/runs/{key}", status_code=202)
async def start(request: Request, run_id: RunId, tenant: Tenant, goal: Text):
    with suppress(tr.RunBusyError):  # It is a repeat.
        await request.state.group.start(work, run_id, goal, tenant)
    await anext(store.follow(run_id))  # Once its first event is stored, a run survives a kill.


@app.get("/runs")
async def runs(tenant: Tenant, after: str | None = None):
    return await store.runs(metadata={"tenant": tenant}, limit=50, after=after)


@app.get("/runs/{key}")
async def status(run_id: RunId):
    run = await store.info(run_id)
    result = await store.result(run_id) if run.status == "ended" else None
    return {"status": run.status, "questions": await store.questions(run_id), "result": result}


@app.get("/runs/{key}/events")
async def events(run_id: RunId, last_event_id: Annotated[int, Header(ge=0)] = 0):
    await store.info(run_id)  # A 404 must come before the stream begins.
    return EventSourceResponse(
        {"id": str(event.seq), "event": event.type, "data": event.to_json()}
        async for event in store.follow(run_id, after=last_event_id)
        if event.type != "step_saved"
    )


@app.post("/runs/{key}/answers/{question_id}", status_code=204)
async def answer(run_id: RunId, question_id: str, verdict: tr.Verdict):
    await store.answer(run_id, question_id, verdict)


@app.post("/runs/{key}/guidance", status_code=204)
async def guide(run_id: RunId, text: Text):
    await store.tell(run_id, text)


@app.post("/runs/{key}/cancel", status_code=204)
async def cancel(run_id: RunId):
    await store.cancel(run_id)


@app.post("/runs/{key}/resume", status_code=202)
async def resume(request: Request, run_id: RunId, tenant: Tenant):
    await request.state.group.start(work, run_id, (await store.info(run_id)).goal, tenant, True)
