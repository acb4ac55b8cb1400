"""A `local/` model: the file that its name stands for, and llama.cpp's server in this process."""

import json
import os
import re
import secrets
import struct
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import anyio
import platformdirs
from anyio import from_thread, to_thread
from anyio.lowlevel import checkpoint

from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.text import quote
from teamrunner.extras import advice
from teamrunner.llm.protocol import FatalLLMError

_ALIASES = {
    "medium": "HuggingFaceTB/SmolLM3-3B",
    "small": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "tiny": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
_EXTRA = ("gguf", "huggingface_hub", "numpy", "xllamacpp")
_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(\w[\w.-]{0,39}))?", re.ASCII)
_MAX_NAME_CHARS = 4_096
_MAX_CONTEXT_TOKENS = 16_384
_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")
_ZERO_WIDTH_SPACE = "\u200b"
# Raise this when the converter's output changes, so that older files are not used.
_CACHE_FORMAT = "v1"


@dataclass(frozen=True, slots=True)
class Address:
    """Where a running model answers, and the key that it requires."""

    base_url: str
    api_key: str = field(repr=False)


class LocalModel:
    """An alias such as `small`, a GGUF file, or a Hugging Face `owner/name[:quantisation]`.

    Raises `TeamConfigError` if the extra `local` is missing or the name cannot work. Nothing is
    fetched or loaded until `file` or `serve`.
    """

    def __init__(self, name: str) -> None:
        self._source = _source(name)
        if missing := [package for package in _EXTRA if find_spec(package) is None]:
            raise TeamConfigError(advice("local", f"{', '.join(missing)} not found"))
        self._control_token = _any_of(_CHATML_TOKENS)
        # One loaded copy serves all users, on any event loop. The lock is taken in threads only.
        self._server: _Server | None = None
        self._users: set[object] = set()
        self._lock = threading.Lock()
        # Known once it has been served.
        self.context_tokens: int | None = None

    async def file(self) -> Path:
        """Return the GGUF file, which is downloaded and converted if the cache lacks it.

        Raises `TeamConfigError` for a repository that cannot work, and `FatalLLMError` if the
        network or the disk fails.
        """
        if isinstance(self._source, Path):
            return self._source
        name, quantisation = self._source
        target = await to_thread.run_sync(_cache_path, name, quantisation)
        if not await to_thread.run_sync(os.path.exists, target):
            await _download(name, quantisation, target)
        return target

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[Address]:
        """Serve Chat Completions on loopback until the block is left, which any task may do.

        Raises as `file` does, and `TeamConfigError` for a file that llama.cpp cannot load.
        """
        path = await self.file()
        trained_context, control_tokens = await to_thread.run_sync(_read_header, path)
        self._control_token = _any_of([*_CHATML_TOKENS, *control_tokens])
        self.context_tokens = context = min(trained_context, _MAX_CONTEXT_TOKENS)
        self._users.add(user := object())
        try:
            address = await to_thread.run_sync(self._start, path, context)
            await checkpoint()
            yield address
        finally:
            self._users.remove(user)
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(self._stop_if_unused)

    def _start(self, path: Path, context: int) -> Address:
        with self._lock:
            if self._server is None:
                _read_ahead(path)
                self._server = _Server(path, context)
            return self._server.address

    def _stop_if_unused(self) -> None:
        with self._lock:
            if self._server and not self._users:
                server, self._server = self._server, None
                server.stop()

    def escape(self, data: Any) -> Any:
        """Break each control token in JSON data with a zero-width space, so that it is only text.

        The tokens are the model's own once `serve` has been entered, and ChatML's before.
        """
        if isinstance(data, str):
            return self._control_token.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", data)
        if isinstance(data, dict):
            return {key: self.escape(value) for key, value in data.items()}
        return list(map(self.escape, data)) if isinstance(data, list) else data


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Match the first character of any of the tokens, even where two of them overlap."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        if len(token) > 1:
            rests.setdefault(re.escape(token[0]), []).append(re.escape(token[1:]))
    return re.compile("|".join(f"{first}(?={'|'.join(rest)})" for first, rest in rests.items()))


def _source(name: str) -> Path | tuple[str, str]:
    """Return a file, or a repository and the quantisation asked of it."""
    if len(name) > _MAX_NAME_CHARS or not name.isprintable():
        raise TeamConfigError(f"{quote(name)} is neither a file's nor a repository's name")
    if name.lower().endswith(".gguf"):
        try:
            path = Path(name).expanduser().absolute()
            if path.is_file():
                return path
        except (OSError, RuntimeError) as error:
            raise TeamConfigError(f"cannot read the model file {quote(name)}: {error}") from error
        raise TeamConfigError(
            f"no model file {path}; write local/model.gguf for a file in this folder, "
            "or local//models/model.gguf for an absolute path"
        )
    if found := _REPOSITORY.fullmatch(_ALIASES.get(name, name)):
        return found[1], found[2] or ""
    raise TeamConfigError(
        f"{unknown('local model', name, _ALIASES)} "
        "(a .gguf file or a Hugging Face repository, as owner/name, works too)"
    )


def _cache_path(name: str, quantisation: str) -> Path:
    root = os.environ.get("TEAMRUNNER_CACHE") or platformdirs.user_cache_dir("teamrunner")
    folder = Path(root).expanduser().absolute() / "models" / _CACHE_FORMAT / name
    return folder / f"{(quantisation or 'model').lower()}.gguf"


async def _download(name: str, quantisation: str, target: Path) -> None:
    """Run `download.py`, which a cancellation kills. Its progress goes to our stderr."""
    command = [sys.executable, "-P", "-m", "teamrunner.llm.local.download", name, quantisation]
    path = os.pathsep.join(map(str, sys.path))
    env = {"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ, "PYTHONPATH": path}
    try:
        # In a session of its own, it does not get the terminal's Ctrl-C, which is ours to handle.
        async with await anyio.open_process(
            [*command, str(target)], stderr=None, env=env, start_new_session=True
        ) as process:
            assert process.stdout is not None
            output = b"".join([chunk async for chunk in process.stdout])
            status = await process.wait()
    except OSError as error:
        raise FatalLLMError(f"cannot start the download of {quote(name)}: {error}") from error
    if status:
        raise FatalLLMError(f"the download of {quote(name)} ended with status {status}; run again")
    if not await to_thread.run_sync(os.path.exists, target):
        failure = json.loads(output.splitlines()[-1])
        raise (TeamConfigError if failure["config"] else FatalLLMError)(failure["error"])


# llama.cpp's server

_MIN_REPLY_TOKENS = 1_024
_TEMPERATURE = 0.2
_PROMPT_CACHE_MIB = 512
# The server notices a cancelled request only between batches.
_BATCH_TOKENS = 32
# The server looks for dropped connections after each second in which nothing was asked of it.
_NOTICE_SECONDS = 1.1
_ANSWER_SECONDS = 3
_READ_BYTES = 4 << 20


class _Server:
    """Holds the only reference to xllamacpp's server, which stops when that is dropped.

    xllamacpp keeps the GIL while it starts and stops, which stalls the event loop even from a
    thread. So the slow parts, reading the disk and ending requests, are done before either.
    """

    def __init__(self, path: Path, context: int) -> None:
        xllamacpp, api_key = _import_llama_cpp(), secrets.token_urlsafe(32)
        params = xllamacpp.CommonParams()
        _configure(params, context)
        params.model.path = str(path)
        params.api_keys = [api_key]
        try:
            self._server: Any = xllamacpp.Server(params)
        except RuntimeError as error:
            raise TeamConfigError(
                f"llama.cpp could not load {path}; if the file is damaged, delete it and download "
                "it again; otherwise the model is too new for xllamacpp or too large for the memory"
            ) from error
        self.address = Address(f"{self._server.listening_address}/v1", api_key)

    def stop(self) -> None:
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
        key = {"Authorization": f"Bearer {self.address.api_key}"}
        with closing(HTTPConnection(address, timeout=_ANSWER_SECONDS)) as connection:
            connection.request("GET", "/slots", headers=key)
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
    params.n_parallel = 1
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


# A GGUF file's header. The `gguf` package takes seconds to read one, which would delay each start.

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_UNKNOWN_TOKEN, _CONTROL_TOKEN = 2, 3
_MAX_KEYS = 10_000
_MAX_ITEMS = 4_000_000
_MAX_STRING_BYTES = 64_000_000


def _read_header(path: Path) -> tuple[int, list[str]]:
    """Return the model's context size and control tokens, or raise `TeamConfigError`."""
    try:
        with path.open("rb") as file:
            fields = _fields(file)
        tokens = fields["tokenizer.ggml.tokens"]
        kinds = fields.get("tokenizer.ggml.token_type", ())
        context = int(fields[f"{fields['general.architecture']}.context_length"])
        pairs = zip(tokens, kinds, strict=False)
        return context, [str(t) for t, kind in pairs if kind in (_UNKNOWN_TOKEN, _CONTROL_TOKEN)]
    except OSError as error:
        raise TeamConfigError(f"cannot read the model file {path}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError, struct.error) as error:
        raise TeamConfigError(
            f"{path} is not a language model in GGUF format, or is damaged; "
            "delete it and download it again"
        ) from error


def _fields(file: BinaryIO) -> dict[str, Any]:
    magic, version, _tensors, keys = struct.unpack("<4sIQQ", file.read(24))
    if magic != b"GGUF" or version < 2 or keys > _MAX_KEYS:
        raise ValueError("not a GGUF header")
    return {_item(file, _STRING): _value(file) for _ in range(keys)}


def _value(file: BinaryIO) -> Any:
    (kind,) = _unpack(file, "<I")
    if kind != _ARRAY:
        return _item(file, kind)
    kind, count = _unpack(file, "<IQ")
    if count > _MAX_ITEMS:
        raise ValueError("an array is too long")
    return [_item(file, kind) for _ in range(count)]


def _item(file: BinaryIO, kind: int) -> Any:
    if kind != _STRING:
        return _unpack(file, f"<{_NUMBERS[kind]}")[0]
    (size,) = _unpack(file, "<Q")
    if size > _MAX_STRING_BYTES:
        raise ValueError("a string is too long")
    return file.read(size).decode(errors="replace")


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))
