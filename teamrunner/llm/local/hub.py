"""Listing and downloading a Hugging Face repository's files.

We speak HTTP ourselves because a download by `huggingface_hub` cannot be cancelled.
"""

import hashlib
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote as url_quote

import anyio
import httpx
from anyio import from_thread, to_thread
from pydantic import AliasPath, BaseModel, Field, TypeAdapter, ValidationError

from teamrunner.core.errors import TeamConfigError, describe
from teamrunner.core.limits import TRIES
from teamrunner.core.text import quote
from teamrunner.llm.protocol import FatalLLMError

_MAX_LISTING_BYTES = 16_000_000
_CHUNK_BYTES = 4 << 20
_TIMEOUT = httpx.Timeout(120, connect=15)


class RemoteFile(BaseModel):
    path: str
    size: int = 0
    oid: str = Field(pattern=r"^[0-9a-f]{1,64}$")
    sha256: str | None = Field(None, validation_alias=AliasPath("lfs", "oid"))


class Repository:
    def __init__(self, name: str, http: httpx.AsyncClient) -> None:
        self.name = name
        self._http = http

    async def files(self) -> list[RemoteFile]:
        """List the top folder."""
        body = bytearray()
        async with self._http.stream("GET", f"api/models/{self.name}/tree/main") as response:
            self._check(response)
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > _MAX_LISTING_BYTES:
                    break
        try:
            return TypeAdapter(list[RemoteFile]).validate_json(body)
        except ValidationError as error:
            raise FatalLLMError(
                f"{self._http.base_url} sent no usable list of files for {quote(self.name)}; "
                "check HF_ENDPOINT and any proxy"
            ) from error

    async def download(
        self, file: RemoteFile, folder: Path, report: Callable[[int], None] = lambda _: None
    ) -> Path:
        """Fetch what the folder lacks of the file, reporting the bytes so far, and verify it."""
        # Named by its content, so that a part of one version is never continued with another.
        target = anyio.Path(folder / file.oid)
        await target.touch()
        failures = 0
        while (have := (await target.stat()).st_size) < file.size:
            try:
                await self._append(file, target, have, report)
            except httpx.TransportError:
                failures += (await target.stat()).st_size <= have
                if failures == TRIES:
                    raise
        report(file.size)
        if have != file.size or (
            file.sha256 and file.sha256 != await to_thread.run_sync(_sha256, Path(target))
        ):
            await target.unlink()
            raise FatalLLMError(
                f"{quote(file.path)} of {quote(self.name)} arrived damaged; run again to fetch it"
            )
        return Path(target)

    async def _append(
        self, file: RemoteFile, target: anyio.Path, have: int, report: Callable[[int], None]
    ) -> None:
        url = f"{self.name}/resolve/main/{url_quote(file.path)}"
        headers = {"Range": f"bytes={have}-", "Accept-Encoding": "identity"} if have else {}
        async with self._http.stream("GET", url, headers=headers) as response:
            self._check(response)
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                have = 0
            output = await anyio.open_file(target, "ab" if have else "wb")
            try:
                async for chunk in response.aiter_bytes():
                    # Cancelled here, we would leave httpx's nested generators unclosed.
                    with anyio.CancelScope(shield=True):
                        have += await output.write(chunk)
                    report(have)
                    if have > file.size:
                        return
            finally:
                with anyio.CancelScope(shield=True):
                    await output.aclose()
        if have < file.size:
            raise httpx.ReadError("the file ended early")

    def _check(self, response: httpx.Response) -> None:
        if response.status_code in (401, 403, 404):
            raise TeamConfigError(
                f"Hugging Face has no repository {quote(self.name)} that you may read (HTTP "
                f"{response.status_code}); check the name, or set HF_TOKEN for a gated one"
            )
        if not response.is_success:
            raise FatalLLMError(
                f"Hugging Face answered HTTP {response.status_code} for {quote(self.name)}; "
                "run again later, and the download will go on where it stopped"
            )


@asynccontextmanager
async def open_repository(name: str) -> AsyncIterator[Repository]:
    """Connect to the hub. Inside the block, a network failure becomes `FatalLLMError`."""
    endpoint = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    token = os.environ.get("HF_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise TeamConfigError("HF_TOKEN holds characters that no token has; set it again")
    connect = partial(
        httpx.AsyncClient,
        base_url=endpoint,
        headers={"Authorization": f"Bearer {token}"} if token else {},
        timeout=_TIMEOUT,
        follow_redirects=True,
    )
    try:
        async with await to_thread.run_sync(connect) as http:
            yield Repository(name, http)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise FatalLLMError(
            f"could not download {quote(name)} from Hugging Face ({describe(error)}); check the "
            "connection and run again, and the download will go on where it stopped"
        ) from error


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            from_thread.check_cancelled()
            digest.update(chunk)
    return digest.hexdigest()
