"""`teamrunner ui`: the web routes and the live page, for every run in a journal."""

import json
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated
from urllib.parse import quote as url_quote
from urllib.parse import unquote

import anyio
from anyio.abc import TaskGroup, TaskStatus
from fastapi import Query, Request
from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from teamrunner.cli.journal import RunRef, name_of, store_errors, store_flag
from teamrunner.cli.listening import LOOPBACK, has_token, listen, serve_http
from teamrunner.cli.output import Status, one_line, write_output
from teamrunner.cli.report.page import page_of, read_facts
from teamrunner.cli.screen import Screen
from teamrunner.cli.settings import Settings
from teamrunner.cli.signals import run_until_signal
from teamrunner.core.content import Attachment
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import MAX_GOAL_CHARS, checked_text
from teamrunner.integrations.web.routes import Runs, api_for
from teamrunner.store.listing import RunInfo, RunStatus
from teamrunner.store.protocol import Store, busy

_MAX_STREAMS = 100
_POLL_SECONDS, _TICK_SECONDS = 0.1, 5
_PAGE_HEADERS = {"Content-Security-Policy": "frame-ancestors 'none'", "Cache-Control": "no-store"}


def ui(store: Store, port: int) -> Status:
    async def serve() -> None:
        with store_errors():
            await store.runs(limit=1)
        token = secrets.token_urlsafe()
        with listen(LOOPBACK, port) as listener:
            # A browser sends what follows the "#" to no server, in no referrer.
            address = f"http://{LOOPBACK}:{listener.getsockname()[1]}/#token={token}"
            async with anyio.create_task_group() as children:
                app = _app(_EveryRun(store, children), listener.getsockname()[1], token)
                Screen().say(f"the runs in {name_of(store)} are at this address, until Ctrl-C:")
                write_output(address)
                await serve_http(app, listener)

    run_until_signal(serve)
    return Status.DONE


def _app(runs: "_EveryRun", port: int, token: str) -> ASGIApp:
    async def authenticate(request: Request) -> str | None:
        return "owner" if has_token(request.headers, token) else None

    api, page = api_for(runs, authenticate, _MAX_STREAMS), page_of(None)
    hosts = [f"{name}:{port}".removesuffix(":80") for name in (LOOPBACK, "localhost")]

    @api.get("/runs/{run_id}/facts", include_in_schema=False)
    async def facts(
        run_id: str, known: str = "", after: Annotated[int, Query(ge=0)] = 0
    ) -> Response:
        """Answer 204 while the run is as it was at the version that is `known`."""
        run = await runs.find("", run_id)
        unread = len(await runs.store.unread(run.run_id))
        # The calls in flight grow longer with no event.
        tick = time.time() // _TICK_SECONDS if run.status == "running" else run.status
        version = f"{run.started_at} {run.updated_at} {tick} {unread}"
        if version == known:
            return Response(status_code=204)
        # Its id may be another run's by now.
        after *= known.startswith(f"{run.started_at} ")
        found = await read_facts(RunRef(runs.store, run.run_id), after) | {"version": version}
        return Response(json.dumps(found), headers=_PAGE_HEADERS, media_type="application/json")

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = api
        if scope["type"] == "http":
            # After DNS rebinding a request has a foreign Host, and any other site's has its Origin.
            host, origin = map(Headers(scope=scope).get, ("host", "origin"))
            if host not in hosts or origin not in (None, f"http://{host}"):
                app = PlainTextResponse("only this server's own page may ask", 403)
            elif scope["path"] == "/":
                app = HTMLResponse(page, headers=_PAGE_HEADERS)
        await app(scope, receive, send)

    return guarded


class _EveryRun(Runs):
    """All of a journal's runs. A key is the run's id, quoted as in a URL."""

    def __init__(self, store: Store, children: TaskGroup) -> None:
        self.store, self._children = store, children

    def key_of(self, run: RunInfo) -> str:
        return url_quote(run.run_id, safe="")

    async def find(self, tenant: str, key: str) -> RunInfo:
        return await self.store.info(unquote(key))

    async def latest(
        self, tenant: str, status: RunStatus | None, limit: int, after: str | None
    ) -> list[RunInfo]:
        return await self.store.runs(status=status, limit=limit, after=after)

    async def start(self, tenant: str, key: str, goal: str, files: Sequence[Attachment]) -> None:
        raise TeamConfigError("`teamrunner ui` has no team; start a run with `teamrunner run`")

    async def resume(self, tenant: str, run: RunInfo, message: str | None) -> None:
        Settings.stored(run.run_id, run.metadata)
        if run.status == "running":
            raise busy(run.run_id)
        if message is not None:
            message = checked_text("the message", message, MAX_GOAL_CHARS)
        await self._children.start(self._resume, run, message)

    async def _resume(
        self, run: RunInfo, message: str | None, *, task_status: TaskStatus[None]
    ) -> None:
        """Run the command, since a run has its own folder. It is under way once it has an event."""
        options = [*store_flag(self.store), "--ask-later", *(["--message", "-"] * bool(message))]
        command = [sys.executable, "-P", "-m", "teamrunner", "resume", *options, "--", run.run_id]
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
            given.write((message or "").encode())
            given.seek(0)
            child = await anyio.open_process(
                command, stdin=given, stdout=subprocess.DEVNULL, stderr=said, start_new_session=True
            )
            try:
                while True:
                    has_ended = child.returncode is not None
                    if (await self.store.info(run.run_id)).updated_at != run.updated_at:
                        break
                    if has_ended:
                        said.seek(0)
                        lines = said.read().decode(errors="replace").splitlines()
                        errors = [line[7:] for line in lines if line.startswith("error: ")]
                        raise TeamConfigError(one_line((errors or lines or ["it failed"])[0]))
                    await anyio.sleep(_POLL_SECONDS)
                task_status.started()
                await child.wait()
            finally:
                with suppress(ProcessLookupError):
                    child.terminate()
                with anyio.CancelScope(shield=True):
                    await child.wait()
