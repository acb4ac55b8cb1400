"""A web service that runs a team for many tenants, and loses no run when it is killed.

    uvicorn app:app --app-dir examples/service

It reads tenants.json, and keeps its data, in the current folder. See docs/services.md.
"""

import hashlib
import json
import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from runs import Run, lifespan, runs
from sse_starlette import EventSourceResponse, ServerSentEvent
from team import TENANTS, Tenant, store

from teamrunner import PlannedTask, TeamRunnerError, Verdict
from teamrunner.events import RunEnded, RunStopping, StepSaved

MAX_RUNS_PER_TENANT = 100

app = FastAPI(lifespan=lifespan, max_body_size=2_000_000)


async def caller(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Tenant:
    for tenant in TENANTS.values():
        if secrets.compare_digest(tenant.token.encode(), bearer.credentials.encode()):
            return tenant
    raise HTTPException(401, "unknown token", {"WWW-Authenticate": "Bearer"})


def run_id(tenant: Tenant, key: str) -> str:
    """The tenant is part of the id, so nobody can name another's run."""
    return hashlib.sha256(json.dumps([tenant.name, key]).encode()).hexdigest()


async def callers_run(key: str, tenant: Annotated[Tenant, Depends(caller)]) -> Run:
    if run := runs.get(run_id(tenant, key)):
        await run.begun()
    if not (run and run.opened):
        raise HTTPException(404, "no run has this key")
    return run


CallersRun = Annotated[Run, Depends(callers_run)]


@app.exception_handler(TeamRunnerError)
async def unavailable(request: object, error: Exception) -> None:
    # The error's own words may name the server's files.
    raise HTTPException(503, "the run could not be stored or read; try again later")


@app.exception_handler(RequestValidationError)
async def invalid(request: object, error: RequestValidationError) -> None:
    # FastAPI's own answer repeats the input, and fails if that is not valid Unicode.
    raise HTTPException(422, [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()])


@app.put("/runs/{key}", status_code=202)
async def start(
    key: str,
    tenant: Annotated[Tenant, Depends(caller)],
    goal: Annotated[str, Body(embed=True, max_length=100_000, pattern=r"\w")],
) -> dict[str, Any]:
    """Start a run. This is safe to repeat, and goes on with a run that an error stopped."""
    run = runs.get(id_ := run_id(tenant, key)) or Run(id_, tenant, goal)
    if run.goal != goal:
        raise HTTPException(409, "this key belongs to another goal")
    if run.can_start:
        if sum(each.tenant is tenant for each in runs.values() if each.task) >= MAX_RUNS_PER_TENANT:
            raise HTTPException(429, "too many runs at once; wait for one, or cancel one")
        runs[run.id] = run
        run.start()
    await run.begun()
    await anext(store.follow(run.id))  # With its first event on disk, a run survives a kill.
    return await status(run)


@app.get("/runs/{key}")
async def status(run: CallersRun) -> dict[str, Any]:
    if run.plan:
        return {"status": "needs_approval", "tasks": run.plan}
    if run.task:
        return {"status": "running"}
    return {"status": "ended", "result": await store.result(run.id)}


@app.get("/runs/{key}/events")
async def events(
    run: CallersRun, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> EventSourceResponse:
    """Events come from the journal, so an id means the same after a restart."""

    async def stream() -> AsyncIterator[ServerSentEvent]:
        async for event in store.follow(run.id, after=last_event_id):
            # A run that a shutdown ended goes on, so only the result says that it is over.
            if not isinstance(event, StepSaved | RunStopping | RunEnded):
                yield ServerSentEvent(event.to_json(), event=event.type, id=str(event.seq))
        if not run.task:
            yield ServerSentEvent((await store.result(run.id)).model_dump_json(), event="result")

    return EventSourceResponse(stream())


@app.post("/runs/{key}/approval", status_code=204)
async def approve(
    run: CallersRun,
    tasks: list[PlannedTask],
    approved: Annotated[bool, Body(strict=True)],
    feedback: Annotated[str, Body(max_length=4_000)] = "",
) -> None:
    """The caller sends the tasks back, so that a late answer cannot approve a newer plan."""
    if run.plan != tasks:
        raise HTTPException(409, "these tasks are not waiting for approval")
    run.answer(Verdict(approved, feedback))


@app.post("/runs/{key}/cancel")
async def cancel(run: CallersRun) -> dict[str, Any]:
    """Stop a run for good. Its result holds the work so far."""
    run.cancel_mark.touch()
    await run.stop()
    return await status(run)
