"""Each tenant's runs of one team: whose they are, and keeping them going between requests."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from teamrunner.calls.log import logger
from teamrunner.core.content import Attachment
from teamrunner.core.errors import FatalError, RunBusyError, TeamConfigError, describe
from teamrunner.core.events import FollowedUp, RunStopping
from teamrunner.core.limits import MAX_GOAL_CHARS, checked_id, checked_text
from teamrunner.core.text import quote
from teamrunner.integrations.web.routes import MAX_NAME_CHARS, Runs, TooManyError
from teamrunner.runner.run import Run
from teamrunner.runner.setup import (
    RunnerSetup,
    RunOptions,
    RunRequest,
    ToolOptions,
    checked_request,
    shares_a_folder,
)
from teamrunner.store import accounts
from teamrunner.store.listing import RunInfo, RunStatus
from teamrunner.store.protocol import Store, UnknownRunError, unknown_run

_LOOK_SECONDS = 1
_RETRY_SECONDS = 30


class TenantRuns(Runs):
    """A run's id is `TENANT/KEY`, and its metadata names the tenant and the team."""

    def __init__(
        self,
        name: str,
        setup: RunnerSetup,
        store: Store,
        options: Callable[[str], ToolOptions],
        max_runs: int,
    ) -> None:
        self.name, self.store, self.team = name, store, setup.team
        self._setup, self._options, self._max_runs = setup, options, max_runs
        # No run may inherit a variable, such as a user, of the request that happened to start it.
        self._variables = copy_context()
        self._picker: asyncio.Task[None] | None = None
        self._running: dict[asyncio.Task[None], tuple[RunRequest, anyio.CancelScope]] = {}
        self._counts: Counter[str] = Counter()

    # Whose they are

    def _labels(self, tenant: str) -> dict[str, str]:
        return {"tenant": tenant, "served_by": self.name}

    def key_of(self, run: RunInfo) -> str:
        return run.run_id.rpartition("/")[2]

    async def find(self, tenant: str, key: str) -> RunInfo:
        with suppress(UnknownRunError):
            run = await self.store.info(_run_id(tenant, key))
            if run.parent is None and self._labels(tenant).items() <= run.metadata.items():
                return run
        raise unknown_run(key)

    async def latest(
        self,
        tenant: str,
        status: RunStatus | None,
        limit: int,
        after: str | None,
        metadata: Mapping[str, str] | None = None,
    ) -> list[RunInfo]:
        labels = {**(metadata or {}), **self._labels(tenant)}
        runs = await self.store.runs(metadata=labels, status=status, limit=limit, after=after)
        return [run for run in runs if run.parent is None]

    # Starting and resuming

    async def start(
        self,
        tenant: str,
        key: str,
        goal: str,
        files: Sequence[Attachment],
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        run_id, goal = _run_id(tenant, key), checked_text("the goal", goal, MAX_GOAL_CHARS)
        given = self._options(tenant)
        request = self._request(
            tenant,
            goal,
            {
                **given,
                "run_id": run_id,
                "attachments": [*(given.get("attachments") or ()), *files],
                "metadata": {
                    **(given.get("metadata") or {}),
                    **(metadata or {}),
                    **self._labels(tenant),
                },
            },
        )
        try:
            await self.store.info(run_id)
        except UnknownRunError:
            await accounts.create(self.store, request.account or tenant)
            with suppress(RunBusyError), _as_the_servers(but_for="attachment"):
                await self._launch(tenant, request)
        # It may be a repeat, which must not undo a cancel. The first may not be stored yet.
        if (first := await anext(self.store.follow(run_id), None)) is None:
            raise RunBusyError(f"the run {quote(key)} was being started or removed; try again")
        if self._labels(tenant).items() - getattr(first, "metadata", {}).items():
            raise RunBusyError(f"{quote(key)} is a run of another team; choose another id")
        try:
            await anyio.to_thread.run_sync(request.check_is, first)
        except TeamConfigError:
            raise TeamConfigError(
                f"the run {quote(key)} has another goal or other files; choose another id"
            ) from None

    async def resume(self, tenant: str, run: RunInfo, message: str | None) -> None:
        if message is not None:
            message = checked_text("the message", message, MAX_GOAL_CHARS)
            said = [e for e in await self.store.events(run.run_id) if isinstance(e, FollowedUp)]
            if said and said[-1].message == message:
                return  # It is a repeat, which must not be paid for again.
        request = self._request_for(tenant, run)
        unread = await self.store.unread(run.run_id) if run.status == "ended" else ()
        try:
            with _as_the_servers(but_for="follow-ups"):
                # A cancel that found the run stopped would end its next life.
                if any(isinstance(each.message, RunStopping) for each in unread):
                    await Run(replace(request, reopen=True)).to_the_end()
                await self._launch(tenant, replace(request, reopen=True, message=message))
        except RunBusyError:
            raise RunBusyError("the run is running; give it guidance, or cancel it") from None

    async def wake(self, tenant: str, run: RunInfo) -> None:
        """Resume a run that is `interrupted`, unless another has, or it must wait for room."""
        with suppress(RunBusyError, TooManyError), _as_the_servers():
            await self._launch(tenant, self._request_for(tenant, run))

    def _request_for(self, tenant: str, run: RunInfo) -> RunRequest:
        # A stored run has its own, and a budget that was raised is to count.
        stored: RunOptions = {"tasks": None, "attachments": None, "metadata": None}
        return self._request(
            tenant, None, {**self._options(tenant), **stored, "run_id": run.run_id}
        )

    def _request(self, tenant: str, goal: str | None, options: RunOptions) -> RunRequest:
        usual: RunOptions = {"account": tenant, "context": tenant}
        with _as_the_servers(but_for="attachments; the most"):
            return checked_request(self._setup, goal, {**usual, **options, "reopen": False})

    async def _launch(self, tenant: str, request: RunRequest) -> None:
        """Return once the run is stored and under way, or raise what kept it from opening."""
        others = [each for each, _ in self._running.values() if each.run_id != request.run_id]
        if self._counts[tenant] >= self._max_runs:
            raise TooManyError(f"you have {self._max_runs:,} runs going, which is the most")
        if shares_a_folder(self._setup) and any(r.workspace == request.workspace for r in others):
            raise TooManyError("this team works in place, and so on one run at a time")
        if self._picker is None:
            raise TooManyError("the server is stopping")
        opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        scope = anyio.CancelScope()
        task = asyncio.create_task(_run(request, scope, opened), context=self._variables.copy())
        self._running[task], self._counts[tenant] = (request, scope), self._counts[tenant] + 1
        task.add_done_callback(partial(self._ended, tenant))
        await opened

    def _ended(self, tenant: str, task: asyncio.Task[None]) -> None:
        del self._running[task]
        self._counts -= Counter([tenant])

    # The life of the process

    def open(self) -> None:
        """Begin to pick up runs. A mounted application is not told when its service starts."""
        if self._picker is None or self._picker.done():
            self._picker = asyncio.create_task(self._pick_up(), context=self._variables.copy())

    async def close(self) -> None:
        """Leave the runs `interrupted`, for another replica or the next start."""
        picker, self._picker = self._picker, None
        for _, scope in self._running.values():
            scope.cancel()
        if picker:
            picker.cancel()
            await asyncio.wait([picker, *self._running])

    async def _pick_up(self) -> None:
        """Resume each run that has lost its replica, or has had an answer since it stopped."""
        resting: dict[str | None, float] = {}
        while True:
            now, runs = anyio.current_time(), []
            resting = {run_id: until for run_id, until in resting.items() if until > now}
            try:
                labels = {"served_by": self.name}
                runs = await self.store.runs(status="interrupted", metadata=labels)
            except Exception as error:
                if None not in resting:
                    _log("runs_not_listed", error)
                resting.setdefault(None, now + _RETRY_SECONDS)
            for run in reversed(runs):
                try:
                    if run.parent is None and run.run_id not in resting:
                        await self.wake(run.metadata["tenant"], run)
                except Exception as error:
                    _log("run_not_resumed", error, run_id=run.run_id)
                    resting[run.run_id] = now + _RETRY_SECONDS
            await anyio.sleep(_LOOK_SECONDS)


@contextmanager
def _as_the_servers(but_for: str | None = None) -> Iterator[None]:
    """A mistake in the set-up is not the caller's to read, unless it is about what that sent."""
    try:
        yield
    except TeamConfigError as error:
        if but_for and but_for in str(error):
            raise
        raise FatalError(str(error)) from error


def _run_id(tenant: str, key: str) -> str:
    """A key holds no slash, so no two tenants' runs can have one id."""
    if len(checked_id("a run's id", key)) > MAX_NAME_CHARS or "/" in key:
        raise TeamConfigError(f"a run's id has at most {MAX_NAME_CHARS} characters, and no slash")
    return f"{tenant}/{key}"


async def _run(request: RunRequest, scope: anyio.CancelScope, opened: asyncio.Future[None]) -> None:
    run = Run(request)
    try:
        with scope:
            async with run.started():
                if run.driver:
                    await run.driver.flush()
                if not opened.done():
                    opened.set_result(None)
                await run.over.wait()
    except Exception as error:
        if not opened.done():
            opened.set_exception(error)
        # A run with no usable plan has logged and stored that itself.
        elif run.result is None:
            _log("run_failed", error, run_id=request.run_id)
    finally:
        if not opened.done():
            opened.set_exception(TooManyError("the server is stopping"))


def _log(event: str, error: Exception, **context: Any) -> None:
    if log := logger(logging.ERROR, **context):
        log.error(event, error=describe(error))
