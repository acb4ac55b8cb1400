"""The sandbox: running a command under bubblewrap, where it can change only its workspace."""

import logging
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import anyio.to_thread

from teamrunner.calls.log import logger
from teamrunner.core.text import quote
from teamrunner.workspace.layout import Layout, layout_of, shared_links
from teamrunner.workspace.process import MAX_OUTPUT_BYTES, Finished, StartError, run_process
from teamrunner.workspace.secrets import HiddenFiles, git_config_without_logins, holds_password

# No --new-session: the child has a session of its own already, and must stay in its group.
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--die-with-parent")
_SCRATCH = {
    **dict.fromkeys(["TMPDIR", "TEMP", "TMP"], "/tmp"),
    "XDG_CACHE_HOME": "/tmp/.cache",
    "npm_config_cache": "/tmp/.cache/npm",
}
_PROBE_SECONDS = 20


@dataclass(frozen=True, slots=True, repr=False)
class Sandbox:
    """A bubblewrap that is known to work here. Get one from `find_sandbox`, and keep it."""

    _program: str
    _shown: Sequence[Path]
    _hidden: Sequence[Path]
    _secrets: HiddenFiles | None = None
    _writes: bool = True
    has_network: bool = False

    def for_reading(self) -> "Sandbox":
        """Return the sandbox in which no command can write to its workspace."""
        return replace(self, _writes=False)

    def hiding(self, files: HiddenFiles) -> "Sandbox":
        """Return the sandbox for a model's commands, from which these files are kept."""
        return replace(self, _secrets=files)

    async def run(
        self,
        argv: Sequence[str],
        *,
        workspace: Path,
        writable: bool = True,
        cwd: Path | None = None,
        network: bool = False,
        read_only: Sequence[Path] = (),
        env: Mapping[str, str] | None = None,
        stdin: str | None = None,
        seconds: float | None = None,
        max_output: int = MAX_OUTPUT_BYTES,
        merge_stderr: bool = False,
    ) -> Finished:
        """Do as `run_process` does, with writes only to `workspace` and a private /tmp.

        `cwd` and `read_only` are absolute, or relative to the workspace. A `read_only` path
        outside the workspace becomes readable, and one inside it stops being writable.
        A task's worktree brings what it needs: its shared folders, git's objects, the rest of it.
        Raises `StartError` if the folder to run in is missing, or too much is to be hidden.
        A program that is missing gives status 1 and a line from bubblewrap on stderr.
        """
        network |= self.has_network
        options, layout = await anyio.to_thread.run_sync(
            self._options_for, workspace, writable and self._writes, cwd, network, read_only
        )
        env = {**_SCRATCH, **(layout.environment(env) if layout else env or {})}
        covers = _Covers()
        try:
            if self._secrets and (
                covering := await anyio.to_thread.run_sync(covers.make, self._secrets, workspace)
            ):
                options, env = [*options, *covering], _NO_DIFFS | env
            return await run_process(
                [*options, "--", *argv],
                env=env,
                stdin=stdin,
                seconds=seconds,
                max_output=max_output,
                merge_stderr=merge_stderr,
            )
        finally:
            if covers.folder:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(shutil.rmtree, covers.folder, True)

    def _options_for(
        self,
        workspace: Path,
        writable: bool,
        cwd: Path | None,
        network: bool,
        read_only: Sequence[Path],
    ) -> tuple[list[str], Layout | None]:
        root = Path(os.path.realpath(workspace))
        start = root / (cwd or "")
        if not os.path.isdir(start):
            raise StartError(f"cannot run a command in {start}: there is no such folder")
        shown = _git_paths(root) if writable else [root, *_git_paths(root)]
        if layout := layout_of(root):
            shown += map(Path, [layout.startup, *layout.readable])
            shown += [Path(layout.tree)] if root != Path(layout.tree) else []
        for path in read_only:
            written, real = Path(os.path.abspath(root / path)), Path(os.path.realpath(root / path))
            if not written.is_relative_to(root):
                shown += [real, written, *_git_paths(real)]
            elif real.is_relative_to(root):  # A command may have linked it to anywhere.
                shown.append(real)
        if network:
            shown.append(Path(os.path.realpath("/etc/resolv.conf")))
        sharing = ["--share-net"] if network else []
        options = self.bubblewrap(root if writable else None, shown, layout)
        return [*options, *sharing, "--chdir", os.path.realpath(start)], layout

    def bubblewrap(
        self, root: Path | None, extra: Sequence[Path], layout: Layout | None = None
    ) -> list[str]:
        """Return bubblewrap and its mounts: `root` writable, `extra` readable. This blocks."""
        writable = [root] if root else []
        shown = [path for path in self._shown if not inside(path, writable)]
        # A path that is already in view through a link cannot be mounted on.
        shown = [p for p in shown if not inside(p, extra) or p == Path(os.path.realpath(p))]
        shown += [p for p in extra if p == Path(os.path.realpath(p)) or not inside(p, shown)]
        hidden = [path for path in self._hidden if not inside(path, [*writable, *extra])]
        folders = [path for path in hidden if os.path.isdir(path)]
        steps: list[tuple[str | Path, ...]] = [
            ("--proc", "/proc"),
            ("--dev", "/dev"),
            ("--tmpfs", "/tmp"),
            *(("--tmpfs", path) for path in folders),
            *(("--ro-bind", os.devnull, path) for path in hidden if os.path.isfile(path)),
            *(("--bind", path, path) for path in writable),
            *(("--ro-bind-try", path, path) for path in dict.fromkeys(shown)),
        ]
        if layout:
            links = _stand_ins(Path(layout.checkout), Path(layout.tree), [*writable, *shown])
            steps += [("--symlink", *link) for link in links]
        # A mount covers those beneath it, so the deeper ones go last.
        steps.sort(key=lambda step: len(Path(step[-1]).parts))
        # Root could change the kernel's settings in /proc/sys even with no capabilities.
        steps += [("--remount-ro", path) for path in [*folders, Path("/proc"), Path("/")]]
        return [self._program, *_ISOLATION, *(str(word) for step in steps for word in step)]


async def find_sandbox() -> Sandbox | None:
    """Return this machine's sandbox, or `None` if bubblewrap is missing or not allowed to run.

    Each call starts a trial command and notes the toolchains that are on PATH at that moment.
    """
    problem = "bubblewrap (Linux only) is not installed"
    if sandbox := await anyio.to_thread.run_sync(_survey):
        argv = await anyio.to_thread.run_sync(sandbox.bubblewrap, None, ())
        try:
            trial = await run_process([*argv, "--", "/bin/sh", "-c", ":"], seconds=_PROBE_SECONDS)
        except StartError as error:
            problem = str(error)
        else:
            if trial.status == 0:
                return sandbox
            problem = trial.stderr.strip() or "bubblewrap did not run"
    if log := logger(logging.INFO):
        log.info("no sandbox", reason=problem)
    return None


def _survey() -> Sandbox | None:
    # The system's copy first: PATH may start with a folder that agents can write to.
    program = shutil.which("bwrap", path=os.defpath) or shutil.which("bwrap")
    if sys.platform != "linux" or not program:
        return None
    home = Path(os.path.abspath(os.path.expanduser("~")))
    system = _system_paths()
    hidden = list(private_paths(Path("/etc")))
    # Covered, not just left out: a service's home may lie in a system folder, as /opt/app does.
    if home.resolve() not in (Path("/"), Path("/tmp"), *(path.resolve() for path in system)):
        hidden.append(home.resolve())
    return Sandbox(program, [*system, *toolchain_paths(home)], hidden)


# Hiding secret files

# Bubblewrap takes 9,000 arguments, and a cover needs three or four.
MAX_HIDDEN = 1_000
_SYSTEM_SETTINGS = ("/etc/pip.conf", "/etc/npmrc", "/etc/gitconfig", "/etc/environment")
_COVER = "# This file is hidden from agents.\n"
_ATTRIBUTES = "/tmp/.hidden-attributes"
_NO_DIFFS = {
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "core.attributesFile",
    "GIT_CONFIG_VALUE_0": _ATTRIBUTES,
}


class _Covers:
    """The files that are mounted over the hidden ones, for one command.

    They are regular files, as `git diff` gives up on a tracked file that has become a device.
    """

    folder: Path | None = None

    def make(self, secrets: HiddenFiles, workspace: Path) -> list[str]:
        root = Path(os.path.realpath(workspace))
        hidden = sorted(set(_hidden_paths(secrets, root)))
        if len(hidden) > MAX_HIDDEN:
            raise StartError(
                f"{len(hidden):,} files are to be hidden from the command, such as "
                f"{quote(hidden[-1].name)}, and the most is {MAX_HIDDEN:,}; deny whole folders, "
                "or open harmless files with an allow rule such as read(tests/**/*.key)"
            )
        if not hidden:
            return []
        self.folder = Path(tempfile.mkdtemp(prefix="teamrunner-"))
        # Or `git diff` and `git log -p` would print what was committed of them.
        top = Path(layout.tree) if (layout := layout_of(root)) else root
        names = [path.relative_to(top).as_posix() for path in hidden if path.is_relative_to(top)]
        patterns = (re.sub(r"[^\w./-]+", "*", name, flags=re.ASCII) for name in names)
        lines = "".join(f"/{each} -diff\n/{each}/** -diff\n" for each in patterns)
        options = ["--ro-bind", self._file("attributes", lines), _ATTRIBUTES]
        cover = self._file("cover", _COVER)
        folders: list[Path] = []
        for number, path in enumerate(hidden):
            if inside(path, folders):
                continue
            if path.is_dir():
                folders.append(path)
                options += ["--tmpfs", str(path), "--remount-ro", str(path)]
            elif _is_git_config(path) and (text := git_config_without_logins(path)):
                options += ["--ro-bind", self._file(str(number), text), str(path)]
            else:
                options += ["--ro-bind", cover, str(path)]
        return options

    def _file(self, name: str, text: str) -> str:
        assert self.folder
        (self.folder / name).write_text(text, encoding="utf-8")
        return str(self.folder / name)


def _is_git_config(path: Path) -> bool:
    return path.name == "config" and (path.parent / "HEAD").exists()


def _hidden_paths(secrets: HiddenFiles, root: Path) -> Iterator[Path]:
    """Yield each path at which the sandbox would show a hidden file or folder."""
    for file in map(Path, _SYSTEM_SETTINGS):
        if holds_password(file) and not file.is_symlink():
            yield file
    layout = layout_of(root)
    top = Path(layout.tree) if layout else root
    found = list(secrets.under(root))
    if top != root:
        found += [path for path in secrets.under(top, "../") if not path.is_relative_to(root)]
    # Each folder that is in view, by its real path, and where it is mounted.
    views = [(top, top)]
    for link, target in shared_links(layout):
        assert layout
        name = Path(os.path.relpath(link, root)).as_posix()
        found += () if link in found else secrets.under(target, f"{name}/")
        views += [(target, target), (target, layout.checkout / link.relative_to(top))]
    for data in _git_paths(root):
        if secrets.hides(".git/config", config := data / "config"):
            found.append(config)
            views.append((data, data))
    # A link that leads out of view, or nowhere, shows nothing and cannot be mounted on.
    for real in {Path(os.path.realpath(path)) for path in found}:
        for source, place in views:
            if real.is_relative_to(source) and real != root and os.path.exists(real):
                yield place / real.relative_to(source)


# What a command may read. All else is simply not there.


_SYSTEM = (
    "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /snap /nix/store /gnu/store "
    "/sys/devices/system/cpu /sys/fs/cgroup"
)
_PROGRAM_FOLDERS = ("bin", "sbin", "shims")
# What a toolchain needs from beside its programs. Its logins are kept there too
# (~/.cargo/credentials.toml, a venv's pip.conf), so the folder is never shown whole.
_TOOLCHAIN_PARTS = (
    "bin sbin shims lib lib64 libexec include share pyvenv.cfg conda-meta ssl versions version "
    "plugins installs pyenv.d rbenv.d registry git pkg conf boot release"
)
_GO_PARTS = "src go.env VERSION"
# Toolchains and package stores that no folder on PATH leads to.
_UNDER_HOME = ".rustup .local/share/uv/python .pyenv/versions .m2/repository go/pkg/mod"
_MAX_POINTER_CHARS = 4_096
# For one folder. Bubblewrap takes 9,000 arguments, and a link needs three.
_MAX_STAND_INS = 1_000


def _system_paths() -> list[Path]:
    return [Path(name) for name in _SYSTEM.split() if os.path.exists(name)]


def private_paths(folder: Path) -> Iterator[Path]:
    """Yield what this user, but not everybody, may read under `folder`: for root, /etc/shadow."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if not entry.stat(follow_symlinks=False).st_mode & stat.S_IROTH:
                    if os.access(entry, os.R_OK):
                        yield Path(entry)
                elif entry.is_dir(follow_symlinks=False):
                    yield from private_paths(Path(entry))


def toolchain_paths(home: Path, folders: Iterable[str] = ()) -> list[Path]:
    """Return what the programs in `folders` need outside the system's folders.

    With no `folders`, the programs are those on PATH, and this Python.
    """
    system = _system_paths()

    def in_view(path: Path) -> bool:
        return inside(path, system) and (home == Path("/") or not path.is_relative_to(home))

    found = {home / name for name in _UNDER_HOME.split()}
    found.add(Path(os.environ.get("RUSTUP_HOME") or home / ".rustup"))
    on_path = list(folders) or [*os.get_exec_path(), os.path.dirname(sys.executable)]
    waiting = [Path(os.path.normpath(name)) for name in on_path if os.path.isabs(name)]
    seen = set()
    while waiting:
        folder = waiting.pop()
        if folder in seen or not os.path.isdir(folder):
            continue
        seen.add(folder)
        if (real := folder.resolve()) != folder:
            # A venv in a workspace may be on PATH, and an agent can relink that to ~/.ssh.
            if folder.is_symlink() and real.name not in _PROGRAM_FOLDERS:
                continue
            waiting.append(real)
        if in_view(folder):
            continue
        found.update(_toolchain(folder, home))
        for program in _linked_programs(folder):
            if program.parent.name in _PROGRAM_FOLDERS:
                waiting.append(program.parent)
            else:
                found.add(program)
    kept: list[Path] = []
    for path in sorted(found):
        if not os.path.exists(path) or in_view(path) or inside(path, kept):
            continue
        if not any(wide.is_relative_to(path.resolve()) for wide in (home.resolve(), Path("/tmp"))):
            kept.append(path)
    return kept


def _toolchain(folder: Path, home: Path) -> Iterator[Path]:
    yield folder
    prefix = folder.parent
    real = prefix.resolve()
    if folder.name not in _PROGRAM_FOLDERS or home.resolve().is_relative_to(real):
        return
    parts = _TOOLCHAIN_PARTS.split()
    if real == (home / ".local").resolve():
        parts = ["lib"]  # ~/.local/share holds keyrings and every application's data.
    elif os.path.exists(prefix / "go.env"):
        parts += _GO_PARTS.split()
    for part in parts:
        if Path(os.path.realpath(prefix / part)) in (real / part, real / "lib"):
            yield prefix / part


def _linked_programs(folder: Path) -> Iterator[Path]:
    """Yield where the links in a folder lead: a venv's interpreter, a program from pipx."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() and os.path.isfile(entry) and os.access(entry, os.X_OK):
                target = Path(os.path.normpath(folder.resolve() / os.readlink(entry)))
                if os.path.isfile(target) and os.access(target, os.X_OK):
                    yield target


def _git_paths(checkout: Path) -> list[Path]:
    """Return a checkout's `.git` and, for a worktree or submodule, the data that it points to.

    A command can make a `.git` where there was none, so a pointer alone proves nothing.
    """
    dot_git = checkout / ".git"
    if not Path(os.path.realpath(dot_git)).is_relative_to(checkout) or not dot_git.exists():
        return []
    found = [dot_git.resolve()]
    if data := _pointed_to(dot_git, "gitdir:"):
        if _pointed_to(data / "gitdir") == dot_git and not data.is_relative_to(checkout):
            found += [data, _pointed_to(data / "commondir") or data]
        elif inside(data, (parent / ".git" for parent in checkout.parents)):
            found.append(data)
    return found


def _pointed_to(file: Path, label: str = "") -> Path | None:
    with suppress(OSError, ValueError):
        if file.is_file():
            with file.open(encoding="utf-8", errors="surrogateescape") as text:
                target = text.read(_MAX_POINTER_CHARS).removeprefix(label).strip()
            return Path(os.path.realpath(file.parent / target, strict=True))
    return None


def _stand_ins(
    checkout: Path, tree: Path, mounted: Collection[Path]
) -> Iterator[tuple[Path, Path]]:
    """Yield the links that make paths in the checkout lead to the worktree, around what is mounted.

    Editable installs, and links in a shared node_modules, name the checkout.
    """
    if inside(checkout, mounted) or os.path.islink(tree) or not os.path.isdir(tree):
        return
    beneath = [path for path in mounted if path.is_relative_to(checkout)]
    for name in sorted(set(os.listdir(tree)) - {".git"})[:_MAX_STAND_INS]:
        if any(path.is_relative_to(checkout / name) for path in beneath):
            yield from _stand_ins(checkout / name, tree / name, beneath)
        else:
            yield tree / name, checkout / name


def inside(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)
