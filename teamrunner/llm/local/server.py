"""llama.cpp's server, started and stopped inside this process."""

import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from anyio import CancelScope, from_thread, to_thread
from anyio.lowlevel import checkpoint

from teamrunner.core.errors import TeamConfigError
from teamrunner.llm.pacing import Semaphore

_MIN_REPLY_TOKENS = 1_024
_SLOTS = 1
_TEMPERATURE = 0.2
_PROMPT_CACHE_MIB = 512
# The server notices a cancelled request only between batches.
_BATCH_TOKENS = 32
# The server looks for dropped connections after each second in which nothing was asked of it.
_NOTICE_SECONDS = 1.1
_ANSWER_SECONDS = 3
_READ_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where a running model answers, and how many requests it works on at once."""

    base_url: str
    api_key: str = field(repr=False)
    slots: int


class SharedServer:
    """One loaded model for all its users, whichever event loops they are on."""

    def __init__(self) -> None:
        self._server = _Server()
        self._endpoint: Endpoint | None = None
        self._users = 0
        self._changing = Semaphore(1)

    @asynccontextmanager
    async def running(self, path: Path, context: int) -> AsyncIterator[Endpoint]:
        counted = False
        try:
            async with self._changing:
                self._users, counted = self._users + 1, True
                if self._endpoint is None:
                    await to_thread.run_sync(_read_ahead, path)
                    self._endpoint = await to_thread.run_sync(self._server.start, path, context)
            await checkpoint()
            yield self._endpoint
        finally:
            if counted:
                with CancelScope(shield=True):
                    await self._leave()

    async def _leave(self) -> None:
        async with self._changing:
            self._users -= 1
            if not self._users:
                self._endpoint, server, self._server = None, self._server, _Server()
                await to_thread.run_sync(server.stop)


class _Server:
    """Holds the only reference to xllamacpp's server, which stops when that is dropped.

    xllamacpp keeps the GIL while it starts and stops, which stalls the event loop even from a
    thread. So the slow parts, reading the disk and ending requests, are done before either.
    """

    def __init__(self) -> None:
        self._server: Any = None
        self._api_key = secrets.token_urlsafe(32)

    def start(self, path: Path, context: int) -> Endpoint:
        xllamacpp = _import_llama_cpp()
        params = xllamacpp.CommonParams()
        _configure(params, context)
        params.model.path = str(path)
        params.api_keys = [self._api_key]
        try:
            self._server = xllamacpp.Server(params)
        except RuntimeError as error:
            raise TeamConfigError(
                f"llama.cpp could not load {path}; if the file is damaged, delete it and download "
                "it again; otherwise the model is too new for xllamacpp or too large for the memory"
            ) from error
        return Endpoint(f"{self._server.listening_address}/v1", self._api_key, _SLOTS)

    def stop(self) -> None:
        if self._server is None:
            return
        # An answer also shows that the server's loop has begun; before that it would miss the stop.
        try:
            with suppress(OSError, HTTPException):
                if self._is_busy():
                    time.sleep(_NOTICE_SECONDS)
                    self._is_busy()  # Answered once the batch under way is done.
        finally:
            self._server = None

    def _is_busy(self) -> bool:
        address = self._server.listening_address.removeprefix("http://")
        with closing(HTTPConnection(address, timeout=_ANSWER_SECONDS)) as connection:
            connection.request("GET", "/slots", None, {"Authorization": f"Bearer {self._api_key}"})
            return b'"is_processing":true' in connection.getresponse().read()


def _read_ahead(path: Path) -> None:
    """Bring the file into the system's page cache. Loading it reports any failure."""
    buffer = bytearray(_READ_BYTES)
    with suppress(OSError), path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            from_thread.check_cancelled()


def _import_llama_cpp() -> Any:
    # OpenMP reads this once, as it loads. Its default is to spin at each barrier for milliseconds,
    # on the very core that the awaited thread needs when other programs are busy.
    ours = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    if ours:
        os.environ["GOMP_SPINCOUNT"] = "1000"
    try:
        import xllamacpp  # type: ignore[import-untyped]
    except ImportError as error:
        raise TeamConfigError(
            f"llama.cpp does not load on this machine ({error}); install what is missing, "
            "or serve the model with Ollama and use ollama/NAME"
        ) from error
    finally:
        if ours:
            os.environ.pop("GOMP_SPINCOUNT", None)
    return xllamacpp


def _configure(params: Any, context: int) -> None:
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.verbosity = -1
    params.ui = False
    params.endpoint_slots = True
    params.warmup = False
    params.fit_params = False
    params.n_ctx = context
    params.n_parallel = _SLOTS
    params.n_batch = params.n_ubatch = _BATCH_TOKENS
    params.n_predict = max(context // 8, _MIN_REPLY_TOKENS)
    params.cache_ram_mib = _PROMPT_CACHE_MIB
    params.sampling.temp = _TEMPERATURE
    for cpu in (params.cpuparams, params.cpuparams_batch):
        cpu.n_threads = _threads()
        cpu.poll = 0


def _threads() -> int:
    """Count the usable processors; past four, half are likely to be hyperthreads or slow cores."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(usable or 1, 4), (usable or 1) // 2)
