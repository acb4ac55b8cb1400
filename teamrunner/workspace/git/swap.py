"""Puts staged files in the place of the user's: `python swap.py PLAN`.

It runs as a process of its own, which finishes even if the run is killed. So that it starts at
once, it imports nothing of ours. The plan is JSON: `folder`, `staged` (a folder with the new
files), `files` (each path with its old and new entry), `modes`, `keep` (folders to leave even if
empty) and `done` (what to rename the plan to at the end).
"""

import errno
import hashlib
import json
import os
import shutil
import signal
import stat
import sys
from contextlib import suppress
from typing import Any

LINK, PROGRAM, FILE = "120000", "100755", "100644"
FOLDER = "folder"


def entry_at(folder: str, path: str) -> str:
    """Return what is at the path, as git's "mode hash"; `FOLDER`; or "" if there is nothing."""
    file = os.path.join(folder, path)
    parent = os.path.dirname(file)
    if os.path.realpath(parent) != parent or not os.path.lexists(file):
        return ""
    status = os.lstat(file)
    if stat.S_ISLNK(status.st_mode):
        target = os.fsencode(os.readlink(file))
        digest = hashlib.sha1(b"blob %d\0%s" % (len(target), target), usedforsecurity=False)
        return f"{LINK} {digest.hexdigest()}"
    if not stat.S_ISREG(status.st_mode):
        return FOLDER if stat.S_ISDIR(status.st_mode) else "special"
    digest = hashlib.sha1(b"blob %d\0" % status.st_size, usedforsecurity=False)
    with open(file, "rb") as content:
        hashlib.file_digest(content, lambda: digest)
    return f"{PROGRAM if status.st_mode & stat.S_IXUSR else FILE} {digest.hexdigest()}"


def swap(plan: dict[str, Any]) -> None:
    """Change each file that still has its old entry. One that has not is the user's newer work."""
    folder, files = plan["folder"], plan["files"]
    for path, (_, new) in files.items():
        if new:
            _prepare(os.path.join(plan["staged"], path), os.path.join(folder, path), plan, path)
    # All that is slow comes first, so that the folder is between two states for only a moment.
    now = {path: entry_at(folder, path) for path in files}
    due = [path for path, (old, _) in files.items() if now[path] in (old, old or FOLDER)]
    for path in due:
        if not files[path][1] and now[path] != FOLDER:
            os.unlink(os.path.join(folder, path))
            with suppress(OSError):
                while (path := os.path.dirname(path)) and path not in plan["keep"]:
                    os.rmdir(os.path.join(folder, path))
    for path in due:
        if files[path][1]:
            _move(os.path.join(plan["staged"], path), os.path.join(folder, path))
    for parent in {parent for path in due for parent in parents_of(path)} | {""}:
        with suppress(OSError):
            flush(os.path.join(folder, parent))


def parents_of(path: str) -> list[str]:
    """Return the folders that a relative path lies in, the nearest first."""
    return [path := os.path.dirname(path) for _ in range(path.count("/"))]


def flush(path: str | os.PathLike[str]) -> None:
    """Make a file, or the names in a folder, outlast a power cut."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _prepare(staged: str, file: str, plan: dict[str, Any], path: str) -> None:
    """Give the new file the owner and the permissions of the old, of which git knows one bit."""
    if os.path.islink(staged):
        return
    flush(staged)
    mode = os.stat(staged).st_mode
    if os.path.isfile(file) and not os.path.islink(file):
        old = os.stat(file)
        if sys.platform != "win32":
            with suppress(OSError):
                os.chown(staged, old.st_uid, old.st_gid)
        runs, mode = mode & stat.S_IXUSR, old.st_mode
        if runs != mode & stat.S_IXUSR:
            mode = mode | (mode & 0o444) >> 2 if runs else mode & ~0o111
    os.chmod(staged, plan["modes"].get(path, stat.S_IMODE(mode)))


def _move(staged: str, file: str) -> None:
    if os.path.isdir(file) and not os.path.islink(file):
        for empty, _, _ in os.walk(file, topdown=False):
            os.rmdir(empty)
    os.makedirs(os.path.dirname(file), exist_ok=True)
    try:
        os.replace(staged, file)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # Only a rename within one file system is atomic.
        draft = os.path.join(os.path.dirname(file), ".teamrunner-landing.tmp")
        try:
            with suppress(FileNotFoundError):
                os.unlink(draft)
            shutil.copy2(staged, draft, follow_symlinks=False)
            if not os.path.islink(draft):
                flush(draft)
            os.replace(draft, file)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with open(sys.argv[1], "rb") as source:
        given = json.load(source)
    try:
        swap(given)
    except OSError as failure:
        sys.exit(str(failure))
    os.replace(sys.argv[1], given["done"])
    flush(os.path.dirname(given["done"]))
