"""Saving a user's file so that a full disk or a kill leaves the old one whole."""

import os
import secrets
import shutil
from pathlib import Path

from teamrunner.core.errors import TeamConfigError
from teamrunner.workspace.layout import DRAFTS


def file_path(name: str, path: object) -> Path:
    """Return the path that a user gave for a file, with `~` expanded. Raises `TeamConfigError`."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise TeamConfigError(f"{name} needs the path of a file, not {path!r:.80}")
    return Path(os.path.expanduser(text))


def draft_beside(path: Path) -> Path:
    return path.with_name(DRAFTS.replace("*", secrets.token_hex(8)))


def replace_file(path: Path, data: bytes) -> None:
    """Write the file all at once, through a link and with the mode that it had."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # A pipe or a device, which must not be replaced.
        return
    path = Path(os.path.realpath(path))
    draft = draft_beside(path)
    try:
        draft.touch()
        if path.exists():
            shutil.copymode(path, draft)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
