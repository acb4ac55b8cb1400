"""Private copies: only approved work reaches the user's folder."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import anyio
import anyio.to_thread
import pytest

from teamrunner import (
    CommandCheck,
    FatalError,
    SQLiteStore,
    TeamConfigError,
    Verdict,
    current_call,
)
from teamrunner.workspace.git import GitError, checkout, user_folder
from tests.support.copies import LINES, copying, doing, kept_data, sh
from tests.support.repositories import commit, contents_of, git, make_repository, put, undo
from tests.support.verified import own_file, read, run, warnings_in, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def rejects(prompt):
    return "REJECTED: no"


async def test_work_reaches_the_folder_only_when_it_lands(folder):
    before = contents_of(folder)

    async def worker(prompt):
        assert (await read("line.txt"), await read("untracked.txt")) == (LINES, "mine\n")
        return await write({"line.txt": "new\n", "src/b.txt": "b\n"})

    async def reviewer(prompt):
        assert contents_of(folder) == before
        return "APPROVED"

    result, _ = await run(copying(folder, worker, reviewer=reviewer), "a")
    assert (result.success, result.branch) == (True, None)
    assert result.changed_files == ["line.txt", "src/b.txt"]
    assert contents_of(folder) == before | {"line.txt": b"new\n", "src/b.txt": b"b\n"}
    assert kept_data() == []


async def test_rejected_work_never_arrives_and_is_kept_as_a_patch(folder):
    before = contents_of(folder)
    worker = doing("echo bad > line.txt; rm untracked.txt; printf 'a\\0b' > image")
    result, events = await run(copying(folder, worker, reviewer=rejects), "a")
    assert (result.stop_reason, result.changed_files) == ("max_rounds", [])
    assert contents_of(folder) == before
    [warning] = warnings_in(events)
    git(folder, "apply", warning.rpartition(" from ")[2])
    assert (folder / "image").read_bytes() == b"a\0b"
    assert kept_data() == ["unlanded"]


async def test_two_tasks_that_each_write_a_file_whole_both_arrive(folder):
    started = {name: anyio.Event() for name in "19"}

    async def worker(prompt):
        name, text = current_call().task.description, await read("line.txt")
        started[name].set()
        for event in started.values():
            await event.wait()
        return await write({"line.txt": text.replace(name, f"task {name}")})

    result, _ = await run(copying(folder, worker, concurrency=2), "1", "9")
    assert result.success
    assert (folder / "line.txt").read_text() == LINES.replace("1", "task 1").replace("9", "task 9")


async def test_the_users_edits_during_the_run_stay_and_a_clash_gets_a_redo(folder):
    async def worker(prompt):
        if "<reason>" in prompt:
            assert "mine\n=======\ntheirs" in await read("line.txt")
            return await write({"line.txt": LINES.replace("5", "mine and theirs")})
        await write({"line.txt": LINES.replace("5", "theirs")})
        put(folder, {"line.txt": LINES.replace("5", "mine"), "meanwhile": "new"})
        return "Done."

    async def reviewer(prompt):
        assert (folder / "line.txt").read_text() == LINES.replace("5", "mine")
        return "APPROVED"

    result, _ = await run(copying(folder, worker, reviewer=reviewer), "a")
    assert (result.success, result.rounds, result.changed_files) == (True, 1, ["line.txt"])
    assert (folder / "line.txt").read_text() == LINES.replace("5", "mine and theirs")
    assert (folder / "meanwhile").exists()


async def test_an_edit_made_while_the_merged_files_are_checked_stays(folder):
    edits = ["1", "3"]

    async def check(task, workspace):
        if edits:
            text, line = (folder / "line.txt").read_text(), edits.pop()
            put(folder, {"line.txt": text.replace(line, "user")})
        return Verdict(True)

    result, _ = await run(copying(folder, doing("sed -i s/9/task/ line.txt"), checks=[check]), "a")
    assert result.success
    assert (folder / "line.txt").read_text().split() == [
        "user",
        "2",
        "user",
        "4",
        "5",
        "6",
        "7",
        "8",
        "task",
    ]


@pytest.mark.parametrize("clash", [False, True])
async def test_a_retry_starts_from_the_newest_files_with_its_own_edits(folder, clash):
    seen = []

    async def worker(prompt):
        if current_call().attempt == 1:
            return await write({"line.txt": LINES.replace("9", "first"), "own": "1"})
        seen.extend([prompt, await read("line.txt"), await read("own")])
        return await write({"line.txt": "all\n"})

    async def reviewer(prompt):
        if current_call().attempt == 2:
            return "APPROVED"
        put(folder, {"line.txt": LINES.replace("9" if clash else "1", "user")})
        return "REJECTED: more"

    result, _ = await run(copying(folder, worker, reviewer=reviewer), "a")
    prompt, text, own = seen
    assert (result.success, own, "user" in text, "first" in text) == (True, "1", True, True)
    assert ("=======" in text) == ("clashed" in prompt) == clash


EVERY_KIND = """
    mv line.txt 'moved é.txt'; rm -r src; echo f > src; rm untracked.txt; mkdir untracked.txt
    echo in > untracked.txt/in; ln -s ../src untracked.txt/link; rm link; echo real > link
    printf 'a\\r\\nB\\r\\n' > crlf.txt; printf '\\0\\377' > image; chmod +x tool; chmod -x private
    chmod 640 only-mode; echo key > new-key; chmod 600 new-key; echo more >> closed
    mv closed-moved moved; chmod 644 closed-opened
    rm closed-too; echo x > "$(printf -- '-odd\\n\\377*')"; echo x > deps.log; echo x > empty/new
"""


async def test_every_kind_of_change_arrives_as_if_made_in_place_and_is_undone(
    folder, tmp_path, store
):
    names = (
        "tool",
        "private",
        "only-mode",
        "closed",
        "closed-too",
        "closed-moved",
        "closed-opened",
    )
    put(folder, {".gitattributes": "* text=auto eol=lf ident\n", "crlf.txt": "a\r\nb\r\n"})
    put(folder, {".gitignore": "*.log\n"} | dict.fromkeys(names, "$Id: x $\n"))
    await sh("ln -s line.txt link; chmod 700 private; chmod 600 closed*; mkdir empty", folder)
    before = contents_of(folder, modes=True)
    shutil.copytree(folder, twin := tmp_path / "twin", symlinks=True)
    await sh(EVERY_KIND, twin)

    result, _ = await run(copying(folder, doing(EVERY_KIND), store=store), "a", run_id="r")
    assert result.success
    assert contents_of(folder, modes=True) == contents_of(twin, modes=True)
    assert "only-mode" in result.changed_files
    assert (await undo(store, "r")).left == []
    assert contents_of(folder, modes=True) == before


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("git init -q vendor; echo x > vendor/file", '"vendor": a repository'),
        ('ln -s "$PWD/line.txt" link', '"link": a link by an absolute path'),
        ("rm -r src; echo x > src", 'cannot land on "src"'),
    ],
)
async def test_what_cannot_arrive_is_refused_by_name(folder, line, named):
    put(folder, {"src/__pycache__/a.pyc": ""})
    before = contents_of(folder)
    result, _ = await run(copying(folder, doing(line), max_rounds=1), "a")
    assert named in result.rejected_tasks[0].feedback
    assert contents_of(folder) == before


@pytest.mark.parametrize("kind", ["submodule", "nested"])
async def test_an_edit_in_a_repository_inside_the_folder_arrives(repo, tmp_path, kind):
    files = {"lib.txt": "old\n", ".gitignore": "own/\n"}
    if kind == "submodule":
        library = make_repository(tmp_path / "library", files)
        git(repo, "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(library), "sub")
        commit(repo)
    else:
        make_repository(repo / "sub", files)
    put(repo, {"sub/own/data": "data"})
    worker = doing("test -L sub/own; grep old sub/lib.txt; echo new > sub/lib.txt")
    result, _ = await run(copying(repo, worker, checks=[CommandCheck("ls sub/lib.txt")]), "a")
    assert (result.success, result.changed_files) == (True, ["sub/lib.txt"])
    assert git(repo / "sub", "status", "--porcelain") == " M lib.txt"


async def test_ignored_folders_are_there_and_ignored_files_that_a_worker_writes_arrive(folder):
    put(folder, {".gitignore": "deps/\nbuild/\nreports/\n*.local\n", "settings.local": "old"})
    put(folder, {"deps/d": "d", "env/pyvenv.cfg": "", "web/node_modules/m": "m", "build/old": "o"})
    put(folder, {"target/CACHEDIR.TAG": "", ".pytest_cache/v": ""})
    before = contents_of(folder)
    worker = doing("""
        test -L deps -a -L env -a -L web/node_modules -a ! -e target -a ! -e .pytest_cache
        cat deps/d build/old settings.local; echo new > settings.local; echo new > build/new
        mkdir reports .ruff_cache made; touch reports/r .ruff_cache/c made/pyvenv.cfg made/python
    """)
    result, _ = await run(copying(folder, worker), "a")
    assert result.changed_files == ["build/new", "reports/r", "settings.local"]
    assert contents_of(folder).keys() - before.keys() == {"build/new", "reports/r"}
    assert result.done_tasks[0].history[0].diff.endswith('"made"]')


async def test_a_check_cannot_write_to_an_ignored_folder(repo, require):
    require(shutil.which("bwrap"), "bubblewrap")
    put(repo, {"deps/d": "d"})
    checks = [CommandCheck("grep d deps/d && ! touch deps/new")]
    result, _ = await run(copying(repo, own_file, checks=checks), "a")
    assert (result.success, os.listdir(repo / "deps")) == (True, ["d"])


async def test_git_says_in_a_copy_what_it_says_in_the_folder_which_stays_untouched(repo):
    put(repo, {"line.txt": "staged\n", "new": "", "deps/d": ""})
    git(repo, "add", "line.txt")
    line = "git status -sb; git log --oneline"
    expected, before = await sh(line, repo), contents_of(repo / ".git")
    result, _ = await run(copying(repo, doing(f"{line}; git stash -q; git stash pop -q")), "a")
    assert result.output == expected
    assert contents_of(repo / ".git") == before


async def test_a_folder_that_an_outer_repository_ignores_is_still_copied(repo):
    put(repo, {"deps/project/src/a.txt": "a"})
    result, _ = await run(copying(repo / "deps/project", doing("echo b > src/a.txt")), "a")
    assert result.changed_files == ["src/a.txt"]


async def test_neither_the_journal_nor_our_own_data_is_in_a_copy(folder, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(folder / "data"))
    runner = copying(
        folder,
        doing("find . -name '*runs*' -o -name teamrunner; touch new"),
        store=SQLiteStore(folder / "runs.db"),
    )
    result, _ = await run(runner, "a")
    assert (result.output, result.changed_files) == ("Done.", ["new"])


@pytest.mark.parametrize(
    ("limit", "value", "said"), [("MAX_FILES", 3, "over 3 files"), ("MAX_BYTES", 10, " GB")]
)
async def test_a_folder_that_is_too_large_is_refused_before_any_call(
    folder, monkeypatch, limit, value, said
):
    monkeypatch.setattr(checkout, limit, value)
    with pytest.raises(TeamConfigError, match=f"{said}.*--in-place"):
        await run(copying(folder, own_file), "a")
    assert kept_data() == []


async def test_a_protected_path_is_refused_and_put_back_for_the_retry(folder):
    worker = doing("test -e first || { echo x > tests/t.txt; touch first; }")
    result, _ = await run(copying(folder, worker, protect=["tests/**"]), "a")
    assert "protected" in result.done_tasks[0].history[0].verdict.feedback
    assert (result.rounds, result.changed_files) == (2, ["first"])


@pytest.mark.parametrize("schedule", ["pipelined", "rounds"])
async def test_the_number_of_copies_follows_the_workers_and_not_the_tasks(repo, schedule):
    worked, places = anyio.Event(), []

    async def worker(prompt):
        places.append(current_call().workspace)
        if len(places) == 12:
            worked.set()
        return await own_file(prompt)

    async def reviewer(prompt):
        await worked.wait()
        places.append(current_call().workspace)
        return "APPROVED" if await read(f"{current_call().task.id}.txt") else "REJECTED: missing"

    runner = copying(repo, worker, reviewer=reviewer, concurrency=2, schedule=schedule)
    result, _ = await run(runner, *"abcdefghijkl")
    assert (result.success, result.rounds, len(result.changed_files)) == (True, 1, 12)
    assert len(set(places)) <= 8


async def test_two_runs_on_one_folder_both_land(folder):
    runner, results = copying(folder, own_file, concurrency=2), []

    async def one(name):
        tasks = [{"id": f"{name}{number}", "description": "Write"} for number in range(3)]
        results.append((await run(runner, *tasks, run_id="same"))[0])

    async with anyio.create_task_group() as group:
        for name in "xy":
            group.start_soon(one, name)
    assert [len(result.changed_files) for result in results] == [3, 3]
    assert (len(list(folder.glob("[xy]?.txt"))), kept_data()) == (6, [])


async def test_secrets_are_in_no_diff_and_no_output_of_a_check(folder):
    put(folder, {".env": "DB_PASSWORD=hunter2hunter2\n"})
    worker = doing("cp .env copied.txt; echo TOKEN=fresh-from-the-worker > .env.local")
    result, events = await run(copying(folder, worker, checks=[CommandCheck("cat .env")]), "a")
    assert result.changed_files == [".env.local", "copied.txt"]
    assert (folder / "copied.txt").read_text() == "DB_PASSWORD=hunter2hunter2\n"
    said = "".join(event.to_json() for event in events)
    assert "DB_PASSWORD" in result.done_tasks[0].history[0].checks[0].output
    assert ("hunter2" in said, "fresh-from" in said) == (False, False)


async def test_undo_leaves_what_the_user_edited_during_the_run_or_since(folder, store):
    async def worker(prompt):
        name = current_call().task.description
        await sh(f"sed -i s/{name}/task/ line.txt; echo x > {name}.txt")
        await sh("sed -i s/3/between/ line.txt" if name == "9" else ":", folder)
        return "Done."

    tasks = [{"id": "1", "description": "1"}, {"id": "9", "description": "9", "depends_on": ["1"]}]
    await run(copying(folder, worker, store=store), *tasks, run_id="r")
    put(folder, {"9.txt": "edited since"})
    undone = await undo(store, "r")
    assert (undone.restored, undone.left) == (["1.txt", "line.txt"], ["9.txt"])
    assert (folder / "line.txt").read_text() == LINES.replace("3", "between")
    assert ((await undo(store, "r")).restored, (folder / "9.txt").exists()) == ([], True)


async def test_a_run_that_was_undone_cannot_resume(folder, store):
    async def worker(prompt):
        if current_call().task.id == "task-2":
            raise FatalError("stop")
        return await own_file(prompt)

    runner = copying(folder, worker, store=store, schedule="pipelined")
    await run(runner, "a", {"description": "b", "depends_on": ["task-1"]}, run_id="r")
    assert (await undo(store, "r")).restored == ["task-1.txt"]
    with pytest.raises(TeamConfigError, match="was undone"):
        await runner.resume("r")


async def test_deleting_a_run_deletes_what_was_kept_of_the_folder(folder, store):
    for run_id in "xy":
        await run(copying(folder, doing(f"touch {run_id}"), store=store), "a", run_id=run_id)
    await store.delete("x")
    assert (await undo(store, "y")).restored == ["y"]
    await store.delete("y")
    assert kept_data() == []


async def test_a_folder_on_another_file_system_gets_its_files_too(repo, require):
    require(
        sys.platform == "linux" and os.stat("/dev/shm").st_dev != repo.stat().st_dev, "/dev/shm"
    )
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        put(Path(name), {"a": "old"})
        await run(copying(name, doing("echo new > a; mkdir b; ln -s ../a b/link")), "a")
        assert contents_of(Path(name)) == {"a": b"new\n", "b/link": "../a"}


async def test_what_running_the_code_does_to_ignored_logs_and_databases_stays_out(folder):
    put(folder, {".gitignore": "*.log\n*.db\n", "app.log": "old\n", "dev.db": "rows", "x.db": ""})
    worker = doing(
        "grep rows dev.db; : > dev.db; rm x.db; echo >> app.log; "
        f"echo >> '{folder}/app.log'; touch new.log"
    )
    result, _ = await run(copying(folder, worker, checks=[CommandCheck("grep rows dev.db")]), "a")
    assert (result.changed_files, (folder / "dev.db").read_text()) == (["new.log"], "rows")
    assert '"app.log", "dev.db", "x.db"' in result.done_tasks[0].history[0].diff


async def test_a_file_that_is_being_written_does_not_stop_the_run(folder, monkeypatch):
    real = user_folder.update_index

    def update_index(git, paths):
        if "live" in paths:
            put(folder, {"live": "newer"})
            raise GitError("git update-index failed: confused by unstable object source data")
        real(git, paths)

    put(folder, {"live": ""})
    monkeypatch.setattr(user_folder, "update_index", update_index)
    result, _ = await run(copying(folder, doing("echo new >> line.txt")), "a")
    assert (result.changed_files, (folder / "live").read_text()) == (["line.txt"], "newer")
    assert (folder / "line.txt").read_text() == LINES + "new\n"


@pytest.mark.parametrize("ignored", ["app\n", ""])
async def test_what_was_built_is_older_than_its_source(folder, ignored):
    put(folder, {".gitignore": ignored, "app": b"\x7fELF stale"})
    (folder / "app").chmod(0o755)
    checks = [CommandCheck("test app -ot src/a.txt")]
    result, _ = await run(
        copying(folder, doing("test app -ot src/a.txt; echo >> app"), checks=checks), "a"
    )
    assert (result.success, result.rounds) == (True, 1)


async def test_a_run_whose_history_is_gone_is_not_resumed(folder, store):
    async def worker(prompt):
        if current_call().task.id == "task-2":
            raise FatalError("stop")
        return await own_file(prompt)

    runner = copying(folder, worker, store=store)
    await run(runner, "a", {"description": "b", "depends_on": ["task-1"]}, run_id="r")
    shutil.rmtree(os.environ["XDG_DATA_HOME"] + "/teamrunner/history")
    with pytest.raises(TeamConfigError, match="are gone"):
        await runner.resume("r")
