"""What a run is given besides its goal: attachments, and what is known of its workspace.

Both are read once, when the run begins, and a resumed run takes them from its store.
"""

import mimetypes
import os
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import anyio.to_thread
from pydantic import TypeAdapter

from teamrunner.calls.call import Blobs
from teamrunner.core.content import (
    MAX_ATTACHMENT_BYTES,
    MODEL_MEDIA_TYPES,
    Attachment,
    StoredFile,
    is_text_type,
    media_type_of,
)
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import MAX_ID_CHARS
from teamrunner.core.project import Project
from teamrunner.core.text import clean, quote
from teamrunner.store.blobs import blob_key

MAX_ATTACHMENTS = 20
MAX_TOTAL_BYTES = 50_000_000
GivenFiles = Sequence[str | os.PathLike[str] | Attachment]
# By the id of a member with a folder of its own, and under "" for the one that the others share.
Projects = Mapping[str, Project]


@dataclass(frozen=True, slots=True)
class Inputs:
    attachments: tuple[Attachment, ...] = ()
    projects: Projects = field(default_factory=dict)


def checked_files(given: object) -> GivenFiles:
    if given is None:
        return ()
    if not isinstance(given, list | tuple):
        raise TeamConfigError(
            f'attachments must be a list, as in attachments=["shot.png"], not {given!r:.80}'
        )
    if len(given) > MAX_ATTACHMENTS:
        raise TeamConfigError(
            f"there are {len(given):,} attachments; the most is {MAX_ATTACHMENTS}"
        )
    for each in given:
        if not isinstance(each, str | os.PathLike | Attachment):
            raise TeamConfigError(
                f"an attachment must be a path or an Attachment, not {type(each).__name__}"
            )
    return tuple(given)


def read_files(given: GivenFiles) -> tuple[Attachment, ...]:
    """Read attachments from the disk, which blocks. Raises `TeamConfigError`."""
    files, room = [], MAX_TOTAL_BYTES
    for each in given:
        files.append(each if isinstance(each, Attachment) else _read(os.fspath(each)))
        if (room := room - len(files[-1].data)) < 0:
            raise TeamConfigError(f"the attachments have over {MAX_TOTAL_BYTES:,} bytes together")
    return tuple(files)


def _read(path: str) -> Attachment:
    try:
        if not stat.S_ISREG(os.stat(real := os.path.expanduser(path)).st_mode):
            raise TeamConfigError(f"cannot attach {quote(path)}: it is not a regular file")
        with open(real, "rb") as file:
            data = file.read(MAX_ATTACHMENT_BYTES + 1)
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise TeamConfigError(f"cannot attach {quote(path)}: {why}") from None
    if not 0 < len(data) <= MAX_ATTACHMENT_BYTES:
        why = f"it has over {MAX_ATTACHMENT_BYTES:,} bytes" if data else "it is empty"
        raise TeamConfigError(f"cannot attach {quote(path)}: {why}")
    name = "".join(c if c.isprintable() else "?" for c in Path(path).name)[-MAX_ID_CHARS:].strip()
    return Attachment(data, media_type_of(data) or _type_by_name(name, data), name)


def _type_by_name(name: str, data: bytes) -> str:
    guess = mimetypes.guess_type(name)[0]
    if guess in MODEL_MEDIA_TYPES:
        return guess  # `Attachment` then says that it holds something else.
    with suppress(UnicodeDecodeError):
        # A name can mislead: ".ts" is known as a video.
        if "\0" not in data.decode():
            return guess if guess and is_text_type(guess) else "text/plain"
    return guess if guess and not is_text_type(guess) else "application/octet-stream"


def check_same_files(run_id: str, given: GivenFiles, keys: Sequence[str]) -> None:
    """Refuse other attachments under a stored run's id. Those that are gone are taken on trust."""
    if not given:
        return
    same = len(given) == len(keys)
    for each, key in zip(given, keys, strict=False):
        with suppress(TeamConfigError):
            same &= blob_key(read_files([each])[0].data) == key
    if not same:
        raise TeamConfigError(
            f"the run {quote(run_id)} began with other attachments; give these a new run_id, "
            "or leave them out to resume it with its own"
        )


async def put_files(files: Sequence[Attachment], blobs: Blobs | None) -> tuple[StoredFile, ...]:
    stored = []
    for each in files:
        hashing = (
            blobs.put_blob(each.data) if blobs else anyio.to_thread.run_sync(blob_key, each.data)
        )
        stored.append(StoredFile(await hashing, each.media_type, each.name))
    return tuple(stored)


async def get_files(stored: Sequence[StoredFile], blobs: Blobs) -> tuple[Attachment, ...]:
    return tuple([Attachment(await blobs.get_blob(f.blob), f.media_type, f.name) for f in stored])


async def survey_projects(
    folders: Mapping[str, Path], mask: Callable[[str], str]
) -> tuple[Projects, list[str]]:
    """Return the project in each folder, and any warnings."""
    from teamrunner.tools.builtin.survey import survey

    found = {
        folder: await anyio.to_thread.run_sync(survey, folder, mask)
        for folder in dict.fromkeys(folders.values())
    }
    warnings = [clean(warning) for _, said in found.values() for warning in said]
    return {key: found[folder][0] for key, folder in folders.items()}, warnings


async def put_projects(projects: Projects, blobs: Blobs) -> str:
    return await blobs.put_blob(_adapter().dump_json(projects))


async def get_projects(key: str | None, blobs: Blobs) -> Projects:
    return _adapter().validate_json(await blobs.get_blob(key)) if key else {}


@cache
def _adapter() -> TypeAdapter[Projects]:
    return TypeAdapter(Projects)
