"""A task's change as a blob, and a run's branches made again from those. All here blocks.

Copies lie on one machine. With these in its store, a run can resume on any other.
"""

import base64
import json
import zlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import anyio.to_thread

from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.text import clean, quote
from teamrunner.workspace.git import swap
from teamrunner.workspace.git.branches import Branches, work_message
from teamrunner.workspace.git.command import Edits, Git, blob_sizes, read_blobs
from teamrunner.workspace.git.worktree import remove, tree_with
from teamrunner.workspace.secrets import is_secret

MAX_BYTES = 100_000_000


@dataclass(frozen=True, slots=True)
class Patch:
    """What a task changed: against the commit `base` or, if it has `landed`, by that commit.

    Attributes:
        note: What `undo` needs of a landing.
        contents: The old and new files in base64, by git's hash, less those in `earlier` blobs.
    """

    base: str
    edits: Edits
    modes: dict[str, int] = field(default_factory=dict)
    conflicts: list[str] = field(default_factory=list)
    landed: bool = False
    note: dict[str, Any] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict, compare=False)
    earlier: list[str] = field(default_factory=list, compare=False)


class PatchWriter:
    """Writes one task's patches, so that each file's content is in only one of them."""

    def __init__(self, git: Git, mask: Callable[[str], str]) -> None:
        self._git, self._mask = git, mask
        self._last: Patch | None = None
        self._stored: set[str] = set()
        self._keys: list[str] = []

    async def write(self, patch: Patch, put: Callable[[bytes], Awaitable[str]]) -> str | None:
        """Store the patch and return its key, or `None` if it is the last one again."""
        if patch == self._last:
            return None
        data, hashes = await anyio.to_thread.run_sync(self._encode, patch)
        key = await put(data)
        self._last = patch
        if hashes:
            self._stored.update(hashes)
            self._keys.append(key)
        return key

    def _encode(self, patch: Patch) -> tuple[bytes, list[str]]:
        # No store gets a secret. Such work can then resume only where it was done.
        entries = (e for path, edit in patch.edits.items() if not is_secret(path) for e in edit)
        sizes = blob_sizes(self._git, set(_hashes(entries)) - self._stored)
        wanted, total = {}, 0
        for hash_ in sorted(sizes, key=sizes.__getitem__):
            if (total := total + sizes[hash_]) <= MAX_BYTES:
                wanted[hash_] = sizes[hash_]
        contents = {}
        for hash_, content in read_blobs(self._git, wanted):
            if self._mask(text := content.decode(errors="replace")) == text:
                contents[hash_] = base64.b64encode(content).decode()
        whole = replace(patch, contents=contents, earlier=self._keys)
        return zlib.compress(json.dumps(asdict(whole)).encode()), list(contents)


async def read_patch(key: str, get: Callable[[str], Awaitable[bytes]]) -> Patch:
    """Return a patch with all its contents."""

    def decode(data: bytes) -> Patch:
        return Patch(**json.loads(zlib.decompress(data)))

    patch = await anyio.to_thread.run_sync(decode, await get(key))
    for earlier in patch.earlier:
        patch.contents.update((await anyio.to_thread.run_sync(decode, await get(earlier))).contents)
    return patch


def check_landed_in(top: Path, patches: Sequence[Patch], earlier: int) -> None:
    """Refuse a folder that is as if these had not landed, such as another machine's own clone.

    The user may well have taken back one of the first `earlier`, which came before a follow-up.
    """
    first = {path: old for patch in reversed(patches) for path, (old, _) in patch.edits.items()}
    last = {path: new for patch in patches for path, (_, new) in patch.edits.items()}
    for paths in (list(first), *(list(patch.edits) for patch in patches[earlier:])):
        changed = [path for path in paths if first[path] != last[path]]
        if changed and all(swap.entry_at(str(top), path) == first[path] for path in changed):
            raise TeamConfigError(
                clean(f"{top} lacks the work that the run has landed, in {listed(changed)}; ")
                + "resume it on the folder that has that work, or start a new run"
            )


class Restorer:
    """Makes a run's commits again. `index` is a file for it to work in."""

    def __init__(self, git: Git, branches: Branches, index: Path) -> None:
        self._git, self._branches, self._index = git, branches, index

    def in_folder(self, patches: Mapping[str, Patch], landing: str | None) -> None:
        """Give a new branch, which is at the folder as it is now, a past with these patches.

        Each gets a base of its own: the folder with just its files as they were. The task that
        was `landing` when the run was killed may be in the folder already.
        """
        branches, now = self._branches, self._branches.head
        for task_id, patch in patches.items():
            lost = self._import(task_id, patch)
            edits = {path: edit for path, edit in patch.edits.items() if path not in lost}
            base = branches.commit(self._tree(now, edits, 0), [branches.head], "Restore")
            branches.advance(base)
            tree = self._tree(base, edits, 1)
            if patch.landed:
                were = {path: mode for path, mode in patch.note["were"].items() if path in edits}
                note = {**patch.note, "were": were, "was": None if lost else patch.base}
                branches.land(task_id, branches.commit(tree, [base], json.dumps(note)))
            elif edits or patch.modes:
                message = work_message(task_id, patch.modes)
                branches.keep(task_id, branches.commit(tree, [base], message))
        branches.advance(branches.commit(branches.tree_of(now), [branches.head], "Read"))
        if landing in branches.tips and branches.holds(branches.head, branches.tips[landing]):
            self._record_landing(landing)

    def _record_landing(self, task_id: str) -> None:
        """Work out the folder as it was without the task's change, and land that change on it."""
        branches, tip = self._branches, self._branches.tips[task_id]
        now, base = branches.tree_of(branches.head), branches.tree_of(branches.fork_point(tip))
        sides = [branches.commit(tree, [tip], "Restore") for tree in (now, base)]
        before = branches.merge(sides[0], sides[1], self._git)
        if before.clean and before.tree != now:
            branches.advance(branches.commit(before.tree, [branches.head], "Restore"))
            note = json.dumps({"were": {}, "keep": []})
            branches.land(task_id, branches.commit(now, [branches.head], note))

    def on_branch(self, task_id: str, patch: Patch) -> None:
        """Move a task's branch to its patch, unless it is there."""
        branches = self._branches
        self._import(task_id, patch, sides=(1,))
        tree, tip = self._tree(patch.base, patch.edits, 1), branches.tips.get(task_id)
        if tip is None or (branches.tree_of(tip), branches.fork_point(tip)) != (tree, patch.base):
            branches.keep(task_id, branches.commit(tree, [patch.base], work_message(task_id, {})))

    def applied(self, task_id: str, patch: Patch, base: str) -> str | None:
        """Return the tree of `base` with the patch, unless its files have changed since."""
        self._import(task_id, patch, sides=(1,))
        unchanged = self._tree(base, patch.edits, 0) == self._branches.tree_of(base)
        return self._tree(base, patch.edits, 1) if unchanged else None

    def _tree(self, commit: str, edits: Edits, side: int) -> str:
        try:
            entries = {path: edit[side] for path, edit in edits.items()}
            return tree_with(self._git, self._index, commit, entries)
        finally:
            remove(self._index)

    def _import(self, task_id: str, patch: Patch, sides: Sequence[int] = (0, 1)) -> list[str]:
        """Give git the contents, and return the paths of a landing for which one is missing."""
        contents = map(base64.b64decode, patch.contents.values())
        stream = b"".join(b"blob\ndata %d\n%s\n" % (len(each), each) for each in contents)
        self._git("fast-import", "--quiet", stdin=stream.decode(errors="surrogateescape"))
        needs = {path: _hashes(edit[side] for side in sides) for path, edit in patch.edits.items()}
        there = blob_sizes(self._git, {hash_ for hashes in needs.values() for hash_ in hashes})
        lost = [path for path, hashes in needs.items() if not there.keys() >= set(hashes)]
        if lost and not patch.landed:
            raise TeamConfigError(
                clean(f"the work on {quote(task_id)} changes {listed(lost)}, which no store gets, ")
                + "as they hold secrets or are too large; resume the run where it last ran"
            )
        return lost


def _hashes(entries: Iterable[str]) -> list[str]:
    # A submodule's entry is no file.
    return [entry[7:] for entry in entries if entry and not entry.startswith("16")]
