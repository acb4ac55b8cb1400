"""Long payloads go to a blob store, and Temporal's history holds only their keys."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Self

from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import PayloadCodec, SerializationContext, WithSerializationContext

from teamrunner.core.errors import TeamConfigError, describe
from teamrunner.store.blobs import BlobError, BlobStore, FolderBlobs, blob_key, get_blob, put_blob

PayloadStore = BlobStore

# All the calls that start at once must fit one message to the server, which takes 4 MB.
_INLINE_BYTES = 4_000
# Only answers to queries are sent as bytes. They enter no history, so to store them would litter.
_INLINE_QUERY_BYTES = 1_500_000
_REFERENCE = b"teamrunner/reference"


class PayloadBlobs:
    """The blob store that was given as `payloads`, with a cache of what was last read from it.

    A step of the workflow reads its payloads one by one, and is retried if that takes too long.
    The cache lets the retry get further.
    """

    def __init__(self, payloads: object, cache_bytes: int = 0) -> None:
        if isinstance(payloads, str | PathLike) and payloads:
            payloads = FolderBlobs(Path(payloads).expanduser().absolute())
        if not isinstance(payloads, BlobStore):
            raise TeamConfigError(
                "payloads must be a folder that all workers and clients share, or have "
                f"`async def put(key, data)` and `async def get(key)`, not {payloads!r:.80}"
            )
        self._blobs = payloads
        self._cache: OrderedDict[str, bytes] = OrderedDict()
        self._cache_room = cache_bytes

    async def write(self, data: bytes) -> str:
        return await put_blob(self._blobs, data)

    async def read(self, key: str) -> bytes:
        try:
            data = self._cache.get(key) or await get_blob(self._blobs, key)
        except BlobError:
            raise
        except Exception as error:
            raise TeamConfigError(
                f"cannot read from the payload store ({describe(error)}); "
                "give every worker and client the same one"
            ) from error
        if key not in self._cache:
            self._cache[key] = data
            self._cache_room -= len(data)
        while self._cache_room < 0:
            self._cache_room += len(self._cache.popitem(last=False)[1])
        return data

    async def write_marker(self, name: str) -> None:
        """Store a few bytes, by which another process can tell that it has the same store."""
        try:
            await self.write(name.encode())
        except Exception as error:
            message = f"cannot write to the payload store: {describe(error)}"
            raise TeamConfigError(message) from error

    async def check_marker(self, name: str) -> None:
        await self.read(blob_key(name.encode()))


class BlobCodec(PayloadCodec, WithSerializationContext):
    """Stores long payloads after the user's own codec, so that what it encrypts stays so."""

    def __init__(self, blobs: PayloadBlobs, inner: PayloadCodec | None = None) -> None:
        self._blobs = blobs
        self._inner = inner

    def with_context(self, context: SerializationContext) -> Self:
        if isinstance(self._inner, WithSerializationContext):
            return type(self)(self._blobs, self._inner.with_context(context))
        return self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        queried = all(payload.metadata.get("encoding") == b"binary/plain" for payload in payloads)
        limit = _INLINE_QUERY_BYTES if queried else _INLINE_BYTES
        encoded = await self._inner.encode(payloads) if self._inner else payloads
        return [p if p.ByteSize() <= limit else await self._reference_to(p) for p in encoded]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        whole = [
            Payload.FromString(await self._blobs.read(payload.data.decode()))
            if payload.metadata.get("encoding") == _REFERENCE
            else payload
            for payload in payloads
        ]
        return await self._inner.decode(whole) if self._inner else whole

    async def _reference_to(self, payload: Payload) -> Payload:
        key = await self._blobs.write(payload.SerializeToString(deterministic=True))
        return Payload(metadata={"encoding": _REFERENCE}, data=key.encode())


def with_blob_codec(client: object, blobs: PayloadBlobs) -> Client:
    """Return a client on the same connection whose long payloads go through the blob store."""
    if not isinstance(client, Client):
        raise TeamConfigError(
            f"client must be what `await temporalio.client.Client.connect(...)` returns, "
            f"not a {type(client).__name__}"
        )
    config = client.config(active_config=True)
    converter = config["data_converter"]
    codec = BlobCodec(blobs, converter.payload_codec)
    config["data_converter"] = replace(converter, payload_codec=codec)
    # The active config holds what plugins have set, and they must not set it twice.
    config["plugins"] = []
    return Client(**config)


class RunBlobs:
    """A run's files. They pass through the client's converter, whose codec may encrypt them."""

    def __init__(self, blobs: PayloadBlobs, client: Client) -> None:
        self._blobs = blobs
        self._converter = client.data_converter

    async def put_blob(self, data: bytes) -> str:
        (payload,) = await self._converter.encode([data])
        return await self._blobs.write(payload.SerializeToString(deterministic=True))

    async def get_blob(self, key: str) -> bytes:
        payload = Payload.FromString(await self._blobs.read(key))
        return bytes(*await self._converter.decode([payload]))
