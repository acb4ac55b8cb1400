"""Long texts and files, kept under the SHA-256 of their bytes."""

import hashlib
import re
from pathlib import Path
from typing import Protocol, runtime_checkable

import anyio.to_thread

from teamrunner.core.errors import TeamRunnerError
from teamrunner.core.text import quote


@runtime_checkable
class BlobStore(Protocol):
    """Where long texts and files are kept, such as a folder, a table or a bucket.

    A key is the SHA-256 of its data, in hex, so the data under a key never changes.
    """

    async def put(self, key: str, data: bytes) -> None:
        """Return once the data is durable and other processes can read it."""

    async def get(self, key: str) -> bytes:
        """Return the data, or raise if there is none: `KeyError`, in our own stores."""


class BlobError(TeamRunnerError):
    """A key is no SHA-256, or the data under it has another."""


def blob_key(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


async def put_blob(blobs: BlobStore, data: bytes) -> str:
    """Store the data, and return its key."""
    await blobs.put(key := blob_key(data), data)
    return key


async def get_blob(blobs: BlobStore, key: str) -> bytes:
    """Return the data, checked against its key. Raises `BlobError`, or what the store raises."""
    # A store may make a path of the key.
    if not re.fullmatch("[0-9a-f]{64}", key):
        raise BlobError(f"{quote(key)} is no key of a blob")
    data = await blobs.get(key)
    if blob_key(data) != key:
        raise BlobError(f"the blob {key} is damaged; restore it from a backup")
    return data


class RunBlobs:
    """A store's blobs, as a run's calls use them."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs

    async def put_blob(self, data: bytes) -> str:
        return await put_blob(self._blobs, data)

    async def get_blob(self, key: str) -> bytes:
        return await get_blob(self._blobs, key)


class FolderBlobs:
    """A `BlobStore` with one file for each blob. The first `put` makes the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def put(self, key: str, data: bytes) -> None:
        await anyio.to_thread.run_sync(self._write, key, data)

    async def get(self, key: str) -> bytes:
        try:
            return await anyio.Path(self._folder, key).read_bytes()
        except FileNotFoundError:
            raise KeyError(f"no blob {key} in {self._folder}") from None

    def _write(self, key: str, data: bytes) -> None:
        from teamrunner.workspace.saving import replace_file

        # Written even if it is there, so that its age says when a run last needed it.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(self._folder / key, data)
