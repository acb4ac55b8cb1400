"""The real command against a mock model: in this process, on pipes or in a terminal."""

import json
import os
import re
import select
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from teamrunner.cli.app import _status_of
from tests.support.model_server import ModelServer, Reply
from tests.support.obliging_model import oblige, purpose
from tests.support.repositories import isolate, make_repository

_STYLE_AND_CURSOR = re.compile(r"\x1b\[[\d;?]*[mAKhl]")
# Tests that a shell has put in the background inherit an ignored SIGINT.
_MAIN = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
from teamrunner.cli import main
main()
"""


class Model:
    """Answers by purpose. Set `tasks`, and `work`, `review` or `output` to what to answer."""

    def __init__(self):
        self.tasks = ["alpha job", "beta job"]
        self.plan = lambda request: json.dumps({"tasks": self.tasks})
        self.work = lambda request: f"did {self.task_of(request)}"
        self.review = oblige
        self.output = "the final answer"
        self.server = ModelServer(self._answer)

    @staticmethod
    def task_of(request):
        said = "".join(text for role, text in request.turns if role == "user")
        found = re.search(r"<task>\n(.*?)\n</task>", said, re.DOTALL)
        return found and found[1]

    def _answer(self, request):
        kind = purpose(request)
        if kind == "text":
            kind = "work" if self.task_of(request) else "output"
        answer = getattr(self, kind)
        return answer(request) if callable(answer) else answer


@pytest.fixture
def model():
    model = Model()
    with model.server:
        yield model


class Command:
    def __init__(self, model, folder, stack):
        self._model, self._folder, self._stack = model, folder, stack

    def start(self, *arguments, env=(), before="", **streams):
        """Start the command. `before` is Python code to run first in its process."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        settings = {"TEAMRUNNER_MODEL": "openai/mock", "OPENAI_BASE_URL": self._model.server.url}
        inherited = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                before + _MAIN,
                *arguments,
            ],
            cwd=self._folder,
            env=inherited | settings | {"TERM": "xterm"} | dict(env),
            start_new_session=True,
            encoding="utf-8",
            **pipes | streams,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def __call__(self, *arguments, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=60)
        assert "Traceback" not in (err or "")
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def in_terminal(self, *arguments, **options):
        pty = pytest.importorskip("pty")
        ours, theirs = pty.openpty()
        self._stack.callback(os.close, ours)
        process = self.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, **options)
        os.close(theirs)
        return Terminal(process, ours)


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self.raw = process, descriptor, b""

    @property
    def text(self):
        """All that was ever shown, less the codes that the command itself may send."""
        return _STYLE_AND_CURSOR.sub("", self.raw.decode(errors="replace"))

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def wait_for(self, text, times=1):
        deadline = time.monotonic() + 60
        while self.text.count(text) < times:
            assert time.monotonic() < deadline, self.text
            assert self._read(), self.text

    def finish(self):
        while self._read():
            pass
        return self.process.wait(60)

    def _read(self):
        assert select.select([self._descriptor], [], [], 60)[0], self.text
        try:
            data = os.read(self._descriptor, 65_536)
        except OSError:
            data = b""
        self.raw += data
        return data


@pytest.fixture
def teamrunner(model, tmp_path):
    with ExitStack() as stack:
        yield Command(model, tmp_path, stack)


class Ran(NamedTuple):
    returncode: int
    stdout: str
    stderr: str

    def after(self, label):
        """Return the words of the command that stderr offers after the label."""
        (line,) = (line for line in self.stderr.splitlines() if line.startswith(f"{label}: "))
        return shlex.split(line.removeprefix(f"{label}: "))

    @property
    def resume_command(self):
        words = self.after("to resume")
        return words[words.index("resume") :]


@pytest.fixture
def cli(model, tmp_path, monkeypatch, capsys):
    """The command in this process, which is quicker where no signal or terminal matters."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEAMRUNNER_MODEL", "openai/mock")
    monkeypatch.setenv("OPENAI_BASE_URL", model.server.url)
    monkeypatch.setattr(sys, "stdin", None)

    def run(*arguments):
        return Ran(_status_of([*map(str, arguments)]), *capsys.readouterr())

    return run


@pytest.fixture
def repo(tmp_path, monkeypatch, model):
    """A repository, and workers who do a task such as "a.txt=one" by writing that file."""
    isolate(monkeypatch, tmp_path)

    def write(request):
        name, _, text = model.task_of(request).partition("=")
        call = ("write", {"path": name, "content": f"{text}\n"})
        return f"wrote {name}" if request.tool_results else Reply(tool_calls=[call])

    model.tasks, model.work = ["a.txt=one", "b.txt=two"], write
    return make_repository(tmp_path / "my  repo", {"README": "hello\n"})


@pytest.fixture
def agent_file(tmp_path):
    def write(name, header=""):
        (tmp_path / "team").mkdir(exist_ok=True)
        text = f"---\nname: {name}\ndescription: Good at {name}\n{header}\n---\nYou are {name}.\n"
        (tmp_path / "team" / f"{name}.md").write_text(text)

    return write
