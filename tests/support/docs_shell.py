"""Run a page's shell blocks in one real bash.

A new Python process for each line would take minutes, so bash hands `teamrunner`, `pip` and
`python` back to this process. Lines that install or measure are checked there, and not carried out.
"""

import argparse
import io
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
from contextlib import chdir, redirect_stdout
from pathlib import Path

import anyio
import pytest

from teamrunner.cli.app import _status_of
from tests.support.docs_runner import run_script
from tests.support.manual import ROOT, to_run

# Bash finds no other program, so a new block cannot fetch or install anything unnoticed.
PROGRAMS = ("cat", "curl", "env", "git", "grep", "jq", "sleep", "sqlite3")
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
_OPENING = r"""
set -eEo pipefail
trap 'echo "failed at line $LINENO: $BASH_COMMAND" >&2' ERR
trap 'echo exit >&$_ASK' EXIT
_hand_back() {
    printf '%s\0' "$@" > "$_FILES/words"
    env -0 > "$_FILES/env"
    cat > "$_FILES/stdin"
    echo command >&$_ASK
    read -r status <&$_ANSWER
    cat "$_FILES/stdout"
    return "$status"
}
teamrunner() { _hand_back teamrunner "$@"; }
pip() { _hand_back pip "$@"; }
python() { if [[ $1 == -c ]]; then "$_PYTHON" "$@"; else _hand_back python "$@"; fi; }
python3() { python "$@"; }
uvicorn() { ANTHROPIC_BASE_URL=$_MOCK exec "$_PYTHON" -m uvicorn --fd "$_SOCKET" "$@"; }
"""


def run_shell(page, server, files):
    """Run the blocks in turn in the current folder, and raise at the first line that fails."""
    (files / "bin").mkdir(parents=True)
    for program in filter(None, map(shutil.which, PROGRAMS)):
        (files / "bin" / Path(program).name).symlink_to(program)
    # In place of uvicorn's usual port.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    script = _OPENING
    for block in to_run(page, "sh"):
        file = files / f"line-{block.line}.sh"
        file.write_text(block.in_place.replace(":8000", f":{port}"), encoding="utf-8")
        script += f"source {shlex.quote(str(file))}\n"
    (asked, ask), (answered, answer) = os.pipe(), os.pipe()
    given = {
        "_FILES": files,
        "_PYTHON": sys.executable,
        "_MOCK": server.url,
        "_SOCKET": listener.fileno(),
    }
    given |= {"_ASK": ask, "_ANSWER": answered, "PATH": files / "bin"}
    with listener, open(asked) as requests, open(answer, "w", buffering=1) as answers:
        bash = subprocess.Popen(
            [shutil.which("bash"), "-c", script],
            env=os.environ | {name: str(value) for name, value in given.items()},
            stdin=subprocess.DEVNULL,
            pass_fds=(ask, answered, listener.fileno()),
            start_new_session=True,
        )
        os.close(ask), os.close(answered)
        try:
            while requests.readline() == "command\n":
                print(_carry_out(files), file=answers)
            # Until it is reaped, its group's id cannot pass to another process.
            os.waitid(os.P_PID, bash.pid, os.WEXITED | os.WNOWAIT)
        finally:
            os.killpg(bash.pid, signal.SIGKILL)
            status = bash.wait()
    assert status == 0, f"a shell block of {page} failed; stderr gives its line"


def _carry_out(files):
    program, *words = (files / "words").read_text().split("\0")[:-1]
    variables = dict(each.split("=", 1) for each in (files / "env").read_text().split("\0")[:-1])
    with (
        pytest.MonkeyPatch.context() as patch,
        chdir(variables["PWD"]),
        (files / "stdout").open("w") as stdout,
        redirect_stdout(stdout),
    ):
        for name in variables.keys() - {"PATH"}:
            patch.setenv(name, variables[name])
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((files / "stdin").read_bytes())))
        return {"teamrunner": teamrunner, "pip": _pip, "python": _python}[program](*words) or 0


def teamrunner(*words):
    """Run the command. A server listens nowhere, and ends after one call from memory."""
    assert "worker" not in words[:1], "this would look for a real Temporal server"
    with pytest.MonkeyPatch.context() as patch:
        if words[0] == "serve":
            patch.setattr("teamrunner.cli.serve.serve_until_stopped", _serve_one_call)
        return _status_of(list(words))


def _serve_one_call(server, ready, tool, *_):
    from mcp import Client

    async def call():
        async with ready(), Client(server) as client:
            return await client.call_tool(tool, {"goal": "Write a greeting"})

    assert not anyio.run(call).is_error


def _pip(command, *targets):
    """The project must have each extra, and its tests must use each other package."""
    extras = _PROJECT["optional-dependencies"]
    declared = {re.match(r"[\w-]+(\[.*\])?", each)[0] for of in extras.values() for each in of}
    assert command == "install"
    for target in targets:
        if ours := re.fullmatch(r"(?:\.|teamrunner(?=.* @ ))(?:\[(.+)\])?(?: @ git\+.*)?", target):
            assert set(re.findall("[^,]+", ours[1] or "")) <= extras.keys(), f"no extra: {target}"
        else:
            assert target.startswith("git+") or target in declared, f"no package: {target}"


def _python(*words):
    match words:
        case ["-m", "teamrunner", *rest]:
            return teamrunner(*rest)
        case ["scripts/run.py", *rest]:
            return teamrunner("run", *rest)
        case ["scripts/test.py", *rest]:
            assert all((ROOT / word).exists() for word in words if "/" in word)
        case ["-m", module, *rest]:
            path = ROOT / module.replace(".", "/")
            _parse_only(path / "__main__.py" if path.is_dir() else path.with_suffix(".py"), rest)
        case [script, *rest]:
            _parse_only(ROOT / script, rest)
    return 0


class _Parsed(BaseException):
    pass


def _parse_only(script, arguments):
    """Run a script until it has accepted its arguments."""
    assert "parse_args(" in script.read_text(encoding="utf-8"), f"{script} would run in full"
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*given):
        parse(*given)
        raise _Parsed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Parsed):  # noqa: PT012
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        run_script(script, *arguments)
