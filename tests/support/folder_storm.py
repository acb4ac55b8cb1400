"""Seeded edits, rejections, conflicts, edits by the user and kills, all on one folder.

    python -m tests.support.folder_storm SCRATCH SEED...

Each line of a file is a number and a set of marks, so that any conflict has one right resolution.
A run lives in a forked process, which is killed at one of the programs that it starts.
"""

import fcntl
import json
import os
import random
import signal
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

import anyio

from teamrunner import SQLiteStore, Verdict, current_call
from teamrunner.workspace.git import swap
from teamrunner.workspace.git.user_folder import history_path
from tests.support.copies import copying
from tests.support.repositories import contents_of, make_repository, put, undo

FILES = ["a.txt", "b é.txt", "src/c.txt", "src/deep/d.txt"]
LINES = range(0, 12, 4)
TASKS = [f"t{number}" for number in range(5)]


def marks_in(text):
    marks = defaultdict(set)
    for number, _, words in (line.partition(":") for line in text.splitlines()):
        if number.isdigit():
            marks[int(number)] |= set(words.split())
    return marks


def text_of(marks):
    return "".join(f"{n}: {' '.join(sorted(marks.get(n, ())))}\r\n" for n in range(12)).encode()


def mark(folder, name, line, word):
    marks = marks_in((folder / name).read_text())
    marks[line].add(word)
    (folder / "draft.pyc").write_bytes(text_of(marks))
    (folder / "draft.pyc").replace(folder / name)


class Storm:
    def __init__(self, scratch, seed):
        self.random = rng = random.Random(seed)
        self.folder, self.log = scratch / "folder", scratch / "user.jsonl"
        self.store = SQLiteStore(scratch / "runs.db")
        self.start = dict.fromkeys(FILES, text_of({})) | {f"old/{id_}": b"\0" for id_ in TASKS}
        (make_repository if seed % 2 else put)(self.folder, self.start)
        self.edits = {
            id_: [(rng.choice(FILES), rng.choice(LINES)) for _ in range(2)] for id_ in TASKS
        }
        self.good_from = {id_: rng.choice([1, 1, 2, 9]) for id_ in TASKS}
        self.schedule = rng.choice(["rounds", "pipelined"])
        self.log.touch()
        # A kill comes from another thread, and is for the run, never for the user's editor.
        self.editing = threading.Lock()

    @contextmanager
    def between_landings(self):
        """An editor that saved over a landing would lose it through no fault of ours."""
        history = history_path(self.folder)
        with open(history / "turn" if history.exists() else self.log, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def user_may_edit(self):
        if self.random.random() < 0.25:
            edit = (self.random.choice(FILES[:3]), self.random.choice(LINES), "user")
            with self.between_landings(), self.editing, self.log.open("a") as log:
                mark(self.folder, *edit)
                print(json.dumps(edit), file=log)

    def expected(self, task_ids):
        files, marks = dict(self.start), {name: defaultdict(set) for name in FILES}
        edits = [*map(json.loads, self.log.read_text().splitlines())]
        for id_ in task_ids:
            edits += [(*place, id_) for place in self.edits[id_]]
            files[f"new/{id_}/moved"] = files.pop(f"old/{id_}")
        for name, line, word in edits:
            marks[name][line].add(word)
        return files | {name: text_of(marks[name]) for name in FILES}

    async def worker(self, prompt):
        call = current_call()
        id_, here = call.task.id, call.workspace
        self.user_may_edit()
        for name, line in self.edits[id_]:
            mark(here, name, line, id_)
        put(here, {f"new/{id_}/moved": b"\0", f"junk-{id_}": ""})
        (here / "old" / id_).unlink(missing_ok=True)
        if call.attempt >= self.good_from[id_]:
            (here / f"junk-{id_}").unlink()
        return "Done."

    async def reviewer(self, prompt):
        self.user_may_edit()
        return "REJECTED: junk" if any(current_call().workspace.glob("junk-*")) else "APPROVED"

    async def check(self, task, workspace):
        self.user_may_edit()
        put(workspace, {"litter": "", FILES[0]: "spoilt"})
        return Verdict(True)

    async def run(self):
        runner = copying(
            self.folder,
            self.worker,
            reviewer=self.reviewer,
            checks=[self.check],
            store=self.store,
            concurrency=2,
            max_rounds=4,
            schedule=self.schedule,
        )
        tasks = [{"id": id_, "description": "Edit"} for id_ in TASKS]
        return await runner.run_until_done("Storm", tasks=tasks, run_id="run")

    def live(self, how, left):
        """Run until the kill: at any program, as a landing starts, or halfway through one."""
        real = subprocess.run

        def die(*_):
            with self.editing:
                os.kill(os.getpid(), signal.SIGKILL)

        def run(argv, **options):
            nonlocal left
            landing = swap.__file__ in argv
            left -= landing or how == "anywhere"
            if left or not (landing or how == "anywhere"):
                return real(argv, **options)
            if landing and how == "halfway":
                move = swap._move
                swap._move = lambda *paths: die(move(*paths))
                swap.swap(json.loads(Path(argv[-1]).read_bytes()))
            elif landing:
                subprocess.Popen(argv, start_new_session=True, pass_fds=options["pass_fds"])
            return die()

        subprocess.run = run
        anyio.run(self.run)

    def blow(self, seen):
        for life in range(4):
            how = self.random.choice(["anywhere", "anywhere", "landing", "halfway"])
            left = self.random.randint(10, 150) if how == "anywhere" else 1
            self.random.seed(self.random.random() + life)
            if not (child := os.fork()):
                self.live(how, left)
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status in (0, -signal.SIGKILL), status
            seen[how] += status != 0
            with self.between_landings():
                landed = [id_ for id_ in TASKS if (self.folder / "new" / id_).exists()]
                torn = history_path(self.folder).parents[1].glob("worktrees/*/landing.json")
                if not any(torn):
                    assert contents_of(self.folder) == self.expected(landed), "before or after"

        result = anyio.run(self.run)
        done = [task.id for task in result.done_tasks]
        assert done == [id_ for id_ in TASKS if self.good_from[id_] < 9], result
        after = self.expected(done)
        assert contents_of(self.folder) == after
        seen["redo"] += sum(bool(a.redo) for task in result.done_tasks for a in task.history)
        seen["rejected"] += len(result.rejected_tasks)

        left = anyio.run(undo, self.store, "run").left
        assert contents_of(self.folder) == self.expected([]) | {name: after[name] for name in left}
        assert all(b"user" in after[name] for name in left)
        seen["left"] += len(left)
        seen["undone"] += sum(after[name] != self.expected([])[name] for name in {*FILES} - {*left})


if __name__ == "__main__":
    seen = Counter()
    for seed in sys.argv[2:]:
        (scratch := Path(sys.argv[1], seed)).mkdir(parents=True)
        # A fork must not inherit the threads of the last storm's runs.
        if not (child := os.fork()):
            os.environ["XDG_DATA_HOME"] = str(scratch / "data")
            Storm(scratch, int(seed)).blow(seen)
            print(json.dumps(seen), flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, f"seed {seed}"
