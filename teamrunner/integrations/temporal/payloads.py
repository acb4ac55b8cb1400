"""Keeping long texts out of Temporal's history, which holds a reference to each."""

import hashlib
import os
import re
import tempfile
from collections import OrderedDict
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Protocol, Self, runtime_checkable

import anyio.to_thread
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import PayloadCodec, SerializationContext, WithSerializationContext

from teamrunner.core.errors import TeamConfigError, TeamRunnerError, describe
from teamrunner.core.text import quote

# All the calls that start at once must fit one message to the server, which takes 4 MB.
_INLINE_BYTES = 4_000
# The board is the one thing sent as bytes. It enters no history, so storing it would only litter.
_INLINE_BOARD_BYTES = 1_500_000
_REMEMBERED_BYTES = 64_000_000
_REFERENCE = b"teamrunner/reference"
_KEY = re.compile("[0-9a-f]{64}")


@runtime_checkable
class PayloadStore(Protocol):
    """Where long texts are kept, such as a bucket. Every worker and client must reach the same.

    A key is the SHA-256 of its data, in hex, so the data under a key never changes.
    """

    async def put(self, key: str, data: bytes) -> None:
        """Return once the data is durable and others can read it."""

    async def get(self, key: str) -> bytes:
        """Return the data, or raise if there is none."""


Payloads = PayloadStore | str | PathLike[str]


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    async def put(self, key: str, data: bytes) -> None:
        await anyio.to_thread.run_sync(self._write, self._path / key, data)

    async def get(self, key: str) -> bytes:
        return await anyio.Path(self._path / key).read_bytes()

    def _write(self, file: Path, data: bytes) -> None:
        # Written even if it is there, so that its age says when a run last needed it.
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._path) as scratch:
            with open(draft := Path(scratch, file.name), "wb") as opened:
                opened.write(data)
                opened.flush()
                os.fsync(opened.fileno())
            draft.replace(file)


def checked_store(payloads: object) -> PayloadStore:
    if isinstance(payloads, str | PathLike) and payloads:
        return _Folder(Path(payloads).expanduser().absolute())
    if not isinstance(payloads, PayloadStore):
        raise TeamConfigError(
            "payloads must be a folder that all workers and clients share, or have "
            f"`async def put(key, data)` and `async def get(key)`, not {payloads!r:.80}"
        )
    return payloads


async def leave_mark(store: PayloadStore, name: str) -> None:
    """Store a few bytes, by which another process can tell that it has the same store."""
    try:
        await store.put(_key_of(name.encode()), name.encode())
    except Exception as error:
        raise TeamConfigError(f"cannot write to the payload store: {describe(error)}") from error


async def check_mark(store: PayloadStore, name: str) -> None:
    await _fetch(store, _key_of(name.encode()))


class _Reader:
    """Remembers what it read last.

    A step of the workflow reads its payloads one by one, and is tried again if that takes too
    long. It must then get further than before.
    """

    def __init__(self, store: PayloadStore, limit: int) -> None:
        self._store = store
        self._limit = limit
        self._read: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0

    async def fetch(self, key: str) -> bytes:
        data = self._read.get(key) or await _fetch(self._store, key)
        self._size += 0 if key in self._read else len(data)
        self._read[key] = data
        while self._size > self._limit:
            self._size -= len(self._read.popitem(last=False)[1])
        return data


class ByReference(PayloadCodec, WithSerializationContext):
    """Stores long payloads after the user's own codec, so that what it encrypts stays so."""

    def __init__(
        self, store: PayloadStore, inner: PayloadCodec | None = None, remembers: bool = True
    ) -> None:
        self._store = store
        self._inner = inner
        self._reader = _Reader(store, _REMEMBERED_BYTES if remembers else 0)

    def with_context(self, context: SerializationContext) -> Self:
        if isinstance(self._inner, WithSerializationContext):
            other = copy(self)
            other._inner = self._inner.with_context(context)
            return other
        return self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        board = all(payload.metadata.get("encoding") == b"binary/plain" for payload in payloads)
        limit = _INLINE_BOARD_BYTES if board else _INLINE_BYTES
        encoded = await self._inner.encode(payloads) if self._inner else payloads
        return [p if p.ByteSize() <= limit else await self._put(p) for p in encoded]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        whole = [
            Payload.FromString(await self._reader.fetch(payload.data.decode()))
            if payload.metadata.get("encoding") == _REFERENCE
            else payload
            for payload in payloads
        ]
        return await self._inner.decode(whole) if self._inner else whole

    async def _put(self, payload: Payload) -> Payload:
        data = payload.SerializeToString(deterministic=True)
        await self._store.put(key := _key_of(data), data)
        return Payload(metadata={"encoding": _REFERENCE}, data=key.encode())


def by_reference(client: object, store: PayloadStore, *, remembers: bool = True) -> Client:
    """Return a client on the same connection whose long payloads go through the store."""
    if not isinstance(client, Client):
        raise TeamConfigError(
            f"client must be what `await temporalio.client.Client.connect(...)` returns, "
            f"not a {type(client).__name__}"
        )
    config = client.config(active_config=True)
    converter = config["data_converter"]
    codec = ByReference(store, converter.payload_codec, remembers)
    config["data_converter"] = replace(converter, payload_codec=codec)
    # The active config holds what plugins have set, and they must not set it twice.
    config["plugins"] = []
    return Client(**config)


def _key_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


async def _fetch(store: PayloadStore, key: str) -> bytes:
    if not _KEY.fullmatch(key):
        raise TeamRunnerError(f"{quote(key)} is no key of a payload")
    try:
        data = await store.get(key)
    except Exception as error:
        raise TeamConfigError(
            f"cannot read from the payload store ({describe(error)}); "
            "give every worker and client the same one"
        ) from error
    if _key_of(data) != key:
        raise TeamRunnerError(f"the payload {key} is damaged; restore it from a backup")
    return data
