"""Running a command under bubblewrap, where it can change nothing but its workspace."""

import logging
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio.to_thread

from teamrunner.calls.log import logger
from teamrunner.workspace import mounts
from teamrunner.workspace.layout import Layout, layout_of
from teamrunner.workspace.process import MAX_OUTPUT_BYTES, Finished, StartError, run_process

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
        Raises `StartError` if the folder to run in is missing. A program that is missing gives
        status 1 and a line from bubblewrap on stderr.
        """
        options, layout = await anyio.to_thread.run_sync(
            self._options_for, workspace, writable, cwd, network, read_only
        )
        return await run_process(
            [self._program, *options, "--", *argv],
            env={**_SCRATCH, **(layout.environment(env) if layout else env or {})},
            stdin=stdin,
            seconds=seconds,
            max_output=max_output,
            merge_stderr=merge_stderr,
        )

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
        shown = mounts.git_paths(root) if writable else [root, *mounts.git_paths(root)]
        if layout := layout_of(root):
            shown += map(Path, [layout.startup, *layout.readable])
            shown += [Path(layout.tree)] if root != Path(layout.tree) else []
        for path in read_only:
            written, real = Path(os.path.abspath(root / path)), Path(os.path.realpath(root / path))
            if not written.is_relative_to(root):
                shown += [real, written, *mounts.git_paths(real)]
            elif real.is_relative_to(root):  # A command may have linked it to anywhere.
                shown.append(real)
        if network:
            shown.append(Path(os.path.realpath("/etc/resolv.conf")))
        sharing = ["--share-net"] if network else []
        options = self._options(root if writable else None, shown, layout)
        return [*options, *sharing, "--chdir", os.path.realpath(start)], layout

    def _options(
        self, root: Path | None, extra: Sequence[Path], layout: Layout | None = None
    ) -> list[str]:
        writable = [root] if root else []
        shown = [path for path in self._shown if not mounts.inside(path, writable)]
        # A path that is already in view through a link cannot be mounted on.
        shown = [p for p in shown if not mounts.inside(p, extra) or p == Path(os.path.realpath(p))]
        shown += [p for p in extra if p == Path(os.path.realpath(p)) or not mounts.inside(p, shown)]
        hidden = [path for path in self._hidden if not mounts.inside(path, [*writable, *extra])]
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
            links = mounts.stand_ins(Path(layout.checkout), Path(layout.tree), [*writable, *shown])
            steps += [("--symlink", *link) for link in links]
        # A mount covers those beneath it, so the deeper ones go last.
        steps.sort(key=lambda step: len(Path(step[-1]).parts))
        # Root could change the kernel's settings in /proc/sys even with no capabilities.
        steps += [("--remount-ro", path) for path in [*folders, Path("/proc"), Path("/")]]
        return [*_ISOLATION, *(str(word) for step in steps for word in step)]


async def find_sandbox() -> Sandbox | None:
    """Return this machine's sandbox, or `None` if bubblewrap is missing or not allowed to run.

    Each call starts a trial command and notes the toolchains that are on PATH at that moment.
    """
    sandbox = await anyio.to_thread.run_sync(_survey)
    problem = await _trial(sandbox) if sandbox else "bubblewrap (Linux only) is not installed"
    if problem is None:
        return sandbox
    if log := logger(logging.INFO):
        log.info("no sandbox", reason=problem)
    return None


def _survey() -> Sandbox | None:
    # The system's copy first: PATH may start with a folder that agents can write to.
    program = shutil.which("bwrap", path=os.defpath) or shutil.which("bwrap")
    if sys.platform != "linux" or not program:
        return None
    home = Path(os.path.abspath(os.path.expanduser("~")))
    system = mounts.system_paths()
    hidden = list(mounts.private_paths(Path("/etc")))
    # Covered, not just left out: a service's home may lie in a system folder, as /opt/app does.
    if home.resolve() not in (Path("/"), Path("/tmp"), *(path.resolve() for path in system)):
        hidden.append(home.resolve())
    return Sandbox(program, [*system, *mounts.toolchain_paths(home)], hidden)


async def _trial(sandbox: Sandbox) -> str | None:
    options = await anyio.to_thread.run_sync(sandbox._options, None, ())
    argv = [sandbox._program, *options, "--", "/bin/sh", "-c", ":"]
    try:
        trial = await run_process(argv, seconds=_PROBE_SECONDS)
    except StartError as error:
        return str(error)
    return None if trial.status == 0 else trial.stderr.strip() or "bubblewrap did not run"
