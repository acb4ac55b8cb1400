"""The virtual environment that run.py and test.py set up for themselves, in .venv-scripts.

It keeps to old syntax, so that a Python which is too old gets a message and no SyntaxError.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".venv-scripts"
VENV = HOME / "venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(BIN / "python")
LEAST_PYTHON = (3, 11)


def launch(arguments, extras, folder=None):
    """Become the environment's Python, with these extras installed and these arguments."""
    if sys.version_info < LEAST_PYTHON:
        fail("teamrunner needs Python 3.11 or newer, and this is " + sys.version.split()[0])
    try:
        prepare(set(extras))
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        fail("cannot set up " + str(VENV) + ": " + str(error))
    os.environ["PATH"] = str(BIN) + os.pathsep + os.environ.get("PATH", os.defpath)
    if folder:
        os.chdir(str(folder))
    if os.name != "nt":
        os.execv(PYTHON, [PYTHON, *arguments])
    # Windows has no exec. The child gets each Ctrl-C too, and decides when to end.
    child = subprocess.Popen([PYTHON, *arguments])
    while child.returncode is None:
        try:
            child.wait()
        except KeyboardInterrupt:
            continue
    sys.exit(child.returncode)


def prepare(extras):
    """Install what is missing. The stamp exists only while the environment is whole."""
    stamp = VENV / "installed.txt"
    # An environment works only at the path, and on the Python, that it was made for.
    made_for = repr((str(ROOT), sys.version)).encode() + (ROOT / "pyproject.toml").read_bytes()
    digest = hashlib.sha256(made_for).hexdigest()
    HOME.mkdir(exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        if os.name != "nt":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        stamped, *installed = (stamp.read_text().split() if stamp.exists() else None) or [""]
        if stamped == digest and extras <= set(installed):
            return
        print("Installing teamrunner into " + str(VENV), file=sys.stderr)
        if stamp.exists():
            stamp.unlink()
        if stamped != digest:
            step(
                [sys.executable, "-m", "venv", "--clear", str(VENV)],
                "on Debian and Ubuntu, install python3-venv",
            )
        wanted = sorted(extras | set(installed))
        target = ".[" + ",".join(wanted) + "]" if wanted else "."
        step([*installer(), "--editable", target], "check the network, and run this command again")
        stamp.write_text(" ".join([digest, *wanted]))


def installer():
    # Compiling every module takes longer than installing it, and most are never imported.
    bytecode = "--compile" if os.environ.get("PYTHONDONTWRITEBYTECODE") else "--no-compile"
    if shutil.which("uv"):
        return ["uv", "pip", "install", "--quiet", "--python", PYTHON, bytecode]
    return [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", bytecode]


def step(command, advice):
    # Stdin may hold the goal, and stdout is for the output alone.
    if subprocess.call(command, cwd=str(ROOT), stdin=subprocess.DEVNULL, stdout=sys.stderr):
        fail("`" + " ".join([Path(command[0]).name, *command[1:3]]) + "` failed; " + advice)


def fail(message):
    print("error: " + message, file=sys.stderr)
    sys.exit(2)
