"""How the built-in tools reach a workspace's files, while other tools and commands change them."""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import anyio.from_thread
from filelock import lock_descriptor, unlock_descriptor

from teamrunner.core.text import quote
from teamrunner.tools.redaction import Mask
from teamrunner.tools.tool import ToolError, in_thread
from teamrunner.workspace.layout import SharedLink, layout_of, shared_links
from teamrunner.workspace.saving import draft_beside
from teamrunner.workspace.secrets import holds_secret


@dataclass(frozen=True, slots=True)
class Workspace:
    """A workspace as one call sees it: less its secrets, and with what the call has read of it.

    A search shows only `readable` paths. A secret file is hidden unless it is `opened`, or the
    call has `created` it. Both functions take a relative POSIX path, and run in a thread.
    """

    root: Path
    readable: Callable[[str], bool] = lambda path: True
    opened: Callable[[str], bool] = lambda path: False
    reads: Reads = field(default_factory=lambda: Reads())
    mask: Mask = field(default_factory=Mask)
    created: set[str] = field(default_factory=set)

    def locate(self, path: str, *, writable: bool = False) -> WorkspacePath:
        """Return where `path` leads, or raise `ToolError` if the call may not go there."""
        file = (_locate_writable if writable else locate)(self.root, path)
        for name in spellings(self.root, path):
            if self.hides(name, file) and os.path.isfile(file.path):
                raise ToolError(
                    f"Refused: {quote(name)} may hold secrets, so it is hidden. To open it, the "
                    f"operator can add the rule 'read({name})' to Permissions(allow=[...]), "
                    "or pass it to --allow."
                )
        return file

    def hides(self, name: str, file: WorkspacePath) -> bool:
        return holds_secret(name, file.path) and not (name in self.created or self.opened(name))


MAX_LISTING_CHARS = 24_000


def first_lines(lines: Iterable[str], limit: int) -> tuple[list[str], bool]:
    """Return the first `limit` lines, or as many as fit, and whether there were more."""
    shown: list[str] = []
    room = MAX_LISTING_CHARS
    for line in lines:
        room -= len(line) + 1
        if room < 0 or len(shown) == limit:
            return shown, True
        shown.append(line)
    return shown, False


# Paths: inside the workspace, or refused


MAX_PATH_CHARS = 1_024
# Windows also opens ".git" as ".git.", ".git::$INDEX_ALLOCATION" and "GIT~1".
_GIT = re.compile(r"(\.git|git~1)[. ]*(:.*)?", re.IGNORECASE | re.DOTALL)
# macOS's HFS+ skips these when it compares names.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


@dataclass(frozen=True, slots=True)
class WorkspacePath:
    """A path with no `..` in it, under a workspace root that has none either.

    Nor has it a link, unless it begins with `shared`: a copy's link to the user's folder.
    """

    root: Path
    relative: PurePath
    shared: SharedLink | None = None

    @property
    def path(self) -> Path:
        return self.root / self.relative

    @property
    def name(self) -> str:
        return self.relative.as_posix()

    def on_disk(self) -> WorkspacePath:
        """Return the same file, by a way that has no link."""
        if self.shared is None:
            return self
        link, target = self.shared
        return WorkspacePath(target.parent, target.name / self.path.relative_to(link))

    def __str__(self) -> str:
        return quote(self.name)


def locate(root: Path, path: str) -> WorkspacePath:
    """Return where `path` leads, or raise `ToolError` if that is outside the workspace."""
    if len(path) > MAX_PATH_CHARS:
        raise ToolError(f"the path has {len(path):,} characters; the limit is {MAX_PATH_CHARS:,}")
    real_root = Path(os.path.realpath(root))
    try:
        path.encode()
        real = Path(os.path.realpath(real_root / path))
    except ValueError as error:
        raise ToolError(f"{quote(path)} is not a valid path: {error}") from None
    if real.is_relative_to(real_root):
        return WorkspacePath(real_root, real.relative_to(real_root))
    for shared in shared_links(layout_of(real_root)):
        if real.is_relative_to(shared.target) and shared.link.is_relative_to(real_root):
            inner = shared.link / real.relative_to(shared.target)
            return WorkspacePath(real_root, inner.relative_to(real_root), shared)
    raise ToolError(f"{quote(path)} is outside the workspace; give a path relative to it")


def _locate_writable(root: Path, path: str) -> WorkspacePath:
    """Do as `locate` does, and refuse git's own files, through which git can run commands."""
    file = locate(root, path)
    if file.shared:
        link = quote(file.shared.link.relative_to(file.root).as_posix())
        raise ToolError(f"{file} is read-only: {link} is shared with the user's own folder")
    names = [name for spelling in spellings(root, path) for name in spelling.split("/")]
    if any(map(_is_git, names)) or file.path.is_relative_to(os.path.realpath(root / ".git")):
        raise ToolError(f"{quote(path)} is part of .git, which cannot be changed")
    return file


def spellings(root: Path, path: str) -> list[str]:
    """Return the workspace-relative POSIX forms of `path`: as written, and with links followed."""
    file = locate(root, path)
    found = []
    for base in (Path(os.path.abspath(root)), file.root):
        if (written := Path(os.path.normpath(base / path))).is_relative_to(base):
            found.append(written.relative_to(base).as_posix())
    return list(dict.fromkeys([*found, file.name]))


def _is_git(name: str) -> bool:
    return bool(_GIT.fullmatch(_INVISIBLE.sub("", name)))


# Reading and replacing a file


MAX_FILE_BYTES = 10_000_000
_LOCK_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Entry:
    """A name in an open folder or, where folders cannot be opened, a whole path."""

    file: WorkspacePath
    folder: int | None
    name: str

    def read(self) -> bytes:
        """Return the content. Raises `OSError`, or `ToolError` for what is no small file."""
        self._check(os.stat(self.name, dir_fd=self.folder, follow_symlinks=False))
        with open(self.name, "rb", opener=self._open) as stream:
            return stream.read(self._check(os.fstat(stream.fileno())))

    def replace(self, content: bytes) -> None:
        """Write the file in one step, so that a reader or a crash finds the old or the new.

        A new file takes the old one's place, so other hard links keep the old content.
        """
        if len(content) > MAX_FILE_BYTES:
            raise self._too_large(len(content))
        old = None
        with suppress(FileNotFoundError):
            old = os.stat(self.name, dir_fd=self.folder, follow_symlinks=False)
        if old and not os.access(self.name, os.W_OK, dir_fd=self.folder):
            raise ToolError(f"{self.file} is read-only")
        draft = draft_beside(Path(self.name))
        try:
            with open(draft, "xb", opener=self._open) as stream:
                if old and sys.platform != "win32":
                    with suppress(OSError):
                        os.fchown(stream.fileno(), old.st_uid, old.st_gid)
                    os.fchmod(stream.fileno(), stat.S_IMODE(old.st_mode))
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            anyio.from_thread.check_cancelled()
            os.replace(draft, self.name, src_dir_fd=self.folder, dst_dir_fd=self.folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=self.folder)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | _NO_FOLLOW, 0o666, dir_fd=self.folder)

    def _check(self, status: os.stat_result) -> int:
        if stat.S_ISDIR(status.st_mode):
            raise ToolError(f"{self.file} is a folder; list its files with glob")
        if not stat.S_ISREG(status.st_mode):
            raise ToolError(f"{self.file} is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise self._too_large(status.st_size)
        return status.st_size

    def _too_large(self, size: int) -> ToolError:
        return ToolError(
            f"{self.file} is too large: {size:,} bytes, where the limit is {MAX_FILE_BYTES:,}; "
            "use bash for it"
        )


if sys.platform == "win32":
    _NO_FOLLOW = 0
    # Windows cannot lock a folder, so there edits take turns only within this process.
    _TURN = threading.Lock()

    @contextmanager
    def open_parent(file: WorkspacePath, *, create: bool = False) -> Iterator[Entry]:
        if create:
            file.path.parent.mkdir(parents=True, exist_ok=True)
        yield Entry(file, None, str(file.path))

    @contextmanager
    def write_lock(entry: Entry) -> Iterator[None]:
        with _TURN:
            yield

else:
    # Neither follow a link nor wait for a FIFO that has just taken the file's place.
    _NO_FOLLOW = os.O_NOFOLLOW | os.O_NONBLOCK

    @contextmanager
    def open_parent(file: WorkspacePath, *, create: bool = False) -> Iterator[Entry]:
        """Open the folder that holds `file`, a name at a time and through no link.

        A sandboxed command may have swapped a folder for a link since the path was checked.
        """
        real = file.on_disk()
        folder = os.open(real.root, os.O_DIRECTORY)
        try:
            for name in real.relative.parent.parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                outer, folder = folder, os.open(name, os.O_DIRECTORY | _NO_FOLLOW, dir_fd=folder)
                os.close(outer)
            yield Entry(file, folder, real.relative.name or ".")
        finally:
            os.close(folder)

    @contextmanager
    def write_lock(entry: Entry) -> Iterator[None]:
        """Keep out other writers, in any process. The folder is locked: the file gets replaced."""
        assert entry.folder is not None
        deadline = time.monotonic() + _LOCK_SECONDS
        # A blocking lock has no time-out, and any command could be holding it.
        while not lock_descriptor(entry.folder, blocking=False):
            if time.monotonic() >= deadline:
                raise ToolError(f"another program has locked the folder of {entry.file}")
            anyio.from_thread.check_cancelled()
            time.sleep(0.005)
        try:
            yield
        finally:
            unlock_descriptor(entry.folder)


# What a call has seen, so that it cannot overwrite a change that it has not


# In place of a digest, for a content that is no longer known. It equals no file's.
_UNKNOWN = b"unknown"
# For each command that is running, the files that file tools have written since it began. It is
# the whole process's, because any two agents or runs in it may share a folder.
_written_during: dict[object, set[Path]] = {}


class Reads:
    """The content of each file as one call last read or wrote it, by workspace-relative path.

    It is tied to no root: give it to the tools of a copy, and it continues there.
    """

    def __init__(self) -> None:
        self._digests: dict[str, bytes | None] = {}
        self._saved: dict[str, bytes | None] = {}
        self._recalled: list[str] = []
        self._lock = threading.Lock()

    def recall(self, steps: Iterable[dict[str, Any]]) -> None:
        """Continue from a resumed call's saved steps. A read with no digest counts as changed."""
        for step in steps:
            for name, digest in step.get("seen", {}).items():
                self._digests[name] = self._saved[name] = digest and bytes.fromhex(digest)
            for _, tool, arguments in step["calls"] if step["kind"] == "reply" else ():
                with suppress(ValueError, LookupError, TypeError, RecursionError):
                    if tool == "read":
                        self._recalled.append(str(json.loads(arguments)["path"]))

    def unsaved(self) -> dict[str, str | None]:
        """Return the digests that are new since this was last asked, to be saved in a step."""
        news = dict(self._digests.copy().items() - self._saved.items())
        self._saved |= news
        return {name: None if digest is None else digest.hex() for name, digest in news.items()}

    def changed(self, root: Path) -> list[str]:
        """Return the files read so far that now differ under `root`. This blocks."""
        known = self._known(root)
        return sorted(name for name, digest in known.items() if _on_disk(root, name) != digest)

    def has(self, file: WorkspacePath) -> bool:
        return file.name in self._known(file.root)

    def note(self, file: WorkspacePath, content: bytes | None) -> None:
        """Record what the call has read: `None` if there was no file."""
        self._digests[file.name] = _digest(content)

    def note_written(self, file: WorkspacePath, content: bytes, *, seen: bool) -> None:
        for written in list(_written_during.values()):
            written.add(file.path)
        if seen:
            self.note(file, content)

    def check(self, file: WorkspacePath, content: bytes | None) -> None:
        """Raise `ToolError` if the call has seen the file with another content."""
        now = _digest(content)
        seen = self._known(file.root).get(file.name, now)
        if seen == now or (seen == _UNKNOWN and content is None):
            return
        how = "may have changed" if seen == _UNKNOWN else "has changed"
        raise ToolError(
            f"{file} {how} since you read it, so nothing was written. "
            "Read it again, and make your change to what is there now."
        )

    @asynccontextmanager
    async def own_command(self, root: Path) -> AsyncIterator[None]:
        """Take what changes meanwhile as the call's own work, unless a file tool wrote it."""
        stale = await in_thread(lambda: self.changed(root))
        written = _written_during[key := object()] = set()

        def catch_up() -> None:
            for name in self._known(root).keys() - stale:
                digest = _on_disk(root, name)
                if root.resolve() / name not in written:
                    self._digests[name] = digest

        try:
            yield
        finally:
            try:
                await in_thread(catch_up)
            finally:
                del _written_during[key]

    def _known(self, root: Path) -> dict[str, bytes | None]:
        with self._lock:
            while self._recalled:
                with suppress(ToolError):
                    self._digests.setdefault(locate(root, self._recalled.pop()).name, _UNKNOWN)
            return self._digests.copy()


def _digest(content: bytes | None) -> bytes | None:
    return None if content is None else hashlib.sha256(content).digest()


def _on_disk(root: Path, name: str) -> bytes | None:
    with suppress(OSError, ToolError), open_parent(locate(root, name)) as entry:
        return _digest(entry.read())
    return None
