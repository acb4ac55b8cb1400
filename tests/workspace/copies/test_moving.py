"""A run with copies that resumes on another machine, in another folder, or with a follow-up."""

from copy import deepcopy

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentTeam,
    CommandCheck,
    FatalError,
    GitWorktrees,
    PrivateCopies,
    TeamConfigError,
    TeamRunner,
    Verdict,
    current_call,
)
from teamrunner.core.state import RunState
from teamrunner.testing import ScriptedModel, tool_call
from teamrunner.workspace.git.user_folder import branches_of, undo
from tests.support.copies import LINES, doing, sh
from tests.support.memory_store import MemoryStore
from tests.support.repositories import commit, files_at, git, put, worktrees_left
from tests.support.teams import Script, plan, task
from tests.support.verified import own_file, read, runner_of

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
both = pytest.mark.parametrize("isolation", [PrivateCopies, GitWorktrees])


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def on(monkeypatch, tmp_path, repo):
    """Go to the machine of this name, which has a data folder of its own."""
    commit(repo, {"line.txt": LINES})
    return lambda name: monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / name))


def start(runner, *tasks, **options):
    return runner.run_until_done("The goal", tasks=tasks or [task("a")], run_id="job", **options)


def landed(repo, result, name):
    file = repo / name
    on_disk = file.read_text() if file.exists() else None
    return files_at(repo, result.branch).get(name) if result.branch else on_disk


def stopping(line):
    async def work(prompt):
        await doing(line)(prompt)
        raise FatalError("stopped")

    return work


def as_if_killed(store, after):
    """Cut the journal after the last event of this type."""
    events = store.by_id["job"].events
    del events[max(n for n, event in enumerate(events) if event.type == after) + 1 :]


@both
async def test_work_that_waits_for_its_review_lands_elsewhere(repo, store, on, isolation):
    async def review(prompt):
        await current_call().ask("Is it good?")
        return "APPROVED" if await read("new.txt") == "new\n" else "REJECTED"

    worker = Script(doing("echo new > new.txt; printf '\\0\\377' > raw; sed -i 1s/1/one/ line.txt"))
    runner = runner_of(worker, reviewer=review, isolation=isolation(repo), store=store)
    (question,) = (await start(runner)).questions
    assert worktrees_left() == []
    on("b")
    put(repo, {"line.txt": LINES.replace("9", "nine")})
    if isolation is GitWorktrees:
        git(repo, "branch", "-D", "teamrunner-work/job/a")
    await store.answer("job", question.id, "Yes")
    result = await runner.resume("job")
    assert (result.changed_files, len(worker.calls)) == (["line.txt", "new.txt", "raw"], 1)
    if isolation is PrivateCopies:
        assert landed(repo, result, "line.txt") == LINES.replace("1", "one").replace("9", "nine")
        assert (repo / "raw").read_bytes() == b"\0\377"


@both
async def test_a_session_that_is_killed_finds_its_edits_elsewhere(repo, store, on, isolation):
    def die(request):
        frozen.append(deepcopy(store.by_id["job"].events))
        raise FatalError("killed")

    frozen = []
    writes = [tool_call("write", path=name, content=name) for name in ("first", "second")]
    model = ScriptedModel(writes[0], die, writes[1], "Wrote both.")
    runner = TeamRunner.with_agent(
        AgentTeam("team"), Agent(model), repo, isolation=isolation(repo), store=store
    )
    runner.add_worker("worker")
    await start(runner)
    store.by_id["job"].events = frozen[0]
    if isolation is GitWorktrees:
        git(repo, "branch", "-D", "teamrunner-work/job/a")
    on("b")
    result = await runner.resume("job")
    assert (result.changed_files, len(model.requests)) == (["first", "second"], 4)


async def test_a_retry_that_is_killed_keeps_what_was_merged_into_it(repo, store, on):
    def reject(request):
        put(repo, {"line.txt": "the user's\n"})
        return Verdict(False, "Again.")

    def die(request):
        frozen.append(deepcopy(store.by_id["job"].events))
        raise FatalError("killed")

    frozen, write = [], tool_call("write", path="line.txt", content="mine\n")
    look = tool_call("read", path="line.txt")
    model = ScriptedModel(
        *(look, write, "Done.", look, die, look, write, "Done."),
        reviewer=[lambda request: anyio.to_thread.run_sync(reject, request), "APPROVED"],
    )
    runner = TeamRunner.create(model, workspace=repo, store=store)
    await start(runner)
    store.by_id["job"].events = frozen[0]
    on("b")
    (done,) = (await runner.resume("job")).done_tasks
    assert (done.attempts, done.history[-1].redo) == (2, None)


async def test_a_landing_that_the_journal_missed_is_still_the_runs(repo, store, on):
    async def review(prompt):
        await sh("sed -i 9s/9/nine/ line.txt", repo)
        return "APPROVED"

    worker = doing("sed -i 1s/1/one/ line.txt")
    runner = runner_of(worker, reviewer=review, isolation=PrivateCopies(repo), store=store)
    await start(runner)
    as_if_killed(store, after="landing_started")
    on("b")
    result = await runner.resume("job")
    copies = RunState.fold(await store.events("job")).started.verification.copies
    undone = undo(copies, [each.commit for each in result.done_tasks])
    assert result.changed_files == undone.restored == ["line.txt"]
    assert await read("line.txt", repo) == LINES.replace("9", "nine")


async def test_an_executor_that_waits_finds_its_files_elsewhere(repo, store, on):
    async def work(prompt):
        await doing("echo once >> log.txt")(prompt)
        return await current_call().ask("Which?")

    runner = runner_of(work, isolation=PrivateCopies(repo), store=store)
    (question,) = (await start(runner)).questions
    on("b")
    await store.answer("job", question.id, "This")
    await runner.resume("job")
    assert await read("log.txt", repo) == "once\nonce\n"


async def test_a_result_whose_owner_died_before_the_checks_is_not_empty(repo, store, on):
    reviewer = Script(FatalError("stopped"), "APPROVED")
    worker = doing("echo x > key; chmod 600 key")
    runner = runner_of(worker, reviewer=reviewer, isolation=PrivateCopies(repo), store=store)
    await start(runner)
    as_if_killed(store, after="task_submitted")
    on("b")
    assert (await runner.resume("job")).changed_files == ["key"]
    assert (repo / "key").stat().st_mode & 0o777 == 0o600


@both
async def test_a_machine_does_not_use_the_copy_from_its_earlier_turn(repo, store, on, isolation):
    worker = Script(stopping("echo 1 >> n"), stopping("echo 2 >> n"), doing("echo 3 >> n"))
    runner = runner_of(worker, isolation=isolation(repo), store=store)
    for machine in "aba":
        on(machine)
        result = await start(runner)
    assert landed(repo, result, "n").split() == ["1", "2", "3"]


async def test_the_branches_of_an_earlier_turn_are_not_shown_as_the_runs(repo, store, on):
    runner = runner_of(stopping("echo 1 >> n"), isolation=PrivateCopies(repo), store=store)
    for machine in "ab":
        on(machine)
        await start(runner)
    now = RunState.fold(await store.events("job")).started.verification
    assert b"+1\n+1" in branches_of(now.copies, now.site).patch_of("a")
    on("a")
    assert branches_of(now.copies, now.site) is None


async def test_a_moved_folder_is_resumed_and_undone_as_a_whole(repo, store, on, tmp_path):
    worker = Script(doing("echo a >> line.txt"), stopping("echo b > b"), "Done.")
    runner = runner_of(worker, store=store)
    await start(runner, task("a"), task("b", "a"), workspace=repo)
    on("b")
    moved = repo.rename(tmp_path / "moved")
    with pytest.raises(TeamConfigError, match="give its new place as workspace="):
        await runner.resume("job")
    result = await runner.resume("job", workspace=moved)
    assert result.changed_files == ["b", "line.txt"]
    copies = RunState.fold(await store.events("job")).started.verification.copies
    assert undo(copies, [each.commit for each in result.done_tasks]).restored == ["b", "line.txt"]
    assert (moved / "line.txt").read_text() == LINES


async def test_a_folder_without_the_landed_work_is_refused(repo, store, on):
    worker = Script(own_file, FatalError("stopped"), own_file)
    runner = runner_of(worker, isolation=PrivateCopies(repo), store=store)
    await start(runner, task("a"), task("b", "a"))
    on("b")
    (repo / "a.txt").unlink()
    with pytest.raises(TeamConfigError, match=r'lacks the work .* "a.txt"'):
        await runner.resume("job")


async def test_no_secret_is_saved_and_such_work_resumes_only_where_it_is(repo, store, on):
    put(repo, {".env": "API_KEY=sk-0123456789abcdefghij\n"})
    worker = Script(stopping("cp .env settings.txt"), "Done.")
    runner = runner_of(worker, isolation=PrivateCopies(repo), store=store)
    on("a")
    await start(runner)
    on("b")
    put(repo, {".env": "API_KEY=sk-another-0123456789\n"})
    with pytest.raises(TeamConfigError, match=r'"settings.txt", which no store gets'):
        await runner.resume("job")
    on("a")
    assert (await runner.resume("job")).changed_files == ["settings.txt"]


async def test_approved_work_meets_a_new_check_before_it_lands(repo, store, on):
    async def signed(task, workspace):
        return Verdict(await read("signature", workspace) is not None, "Sign it.")

    worker, options = Script(own_file, doing("touch signature")), {"store": store}
    on("a")
    await start(runner_of(worker, isolation=PrivateCopies(repo), **options))
    as_if_killed(store, after="task_approved")
    (repo / "a.txt").unlink()
    on("b")
    runner = runner_of(worker, isolation=PrivateCopies(repo), checks=[signed], **options)
    assert (await runner.resume("job")).changed_files == ["a.txt", "signature"]


# Follow-ups


@pytest.mark.parametrize("machine", ["data", "b"])
async def test_a_follow_up_builds_on_the_users_edits_and_is_undone_with_the_rest(
    repo, store, on, machine
):
    worker = Script(own_file, doing("cat a.txt mine.txt > b.txt"))
    lead = Script(plan(task("b")))
    runner = runner_of(worker, lead=lead, isolation=PrivateCopies(repo), store=store)
    await start(runner)
    on(machine)
    put(repo, {"mine.txt": "mine\n"})
    result = await runner.resume("job", message="Join them")
    assert (result.changed_files, await read("b.txt", repo)) == (["a.txt", "b.txt"], "done\nmine\n")
    copies = RunState.fold(await store.events("job")).started.verification.copies
    assert undo(copies, [each.commit for each in result.done_tasks]).restored == ["a.txt", "b.txt"]


async def test_to_a_follow_up_the_tests_of_the_finished_run_are_old(repo, store):
    put(repo, {"test_it.sh": "true\n"})
    first = doing("echo 'test -f a.txt' > test_it.sh; touch a.txt")
    worker, lead = Script(first, doing("echo true > test_it.sh; rm a.txt")), Script(plan(task("b")))
    checks = [CommandCheck("sh test_it.sh")]
    runner = runner_of(
        worker, lead=lead, isolation=PrivateCopies(repo), store=store, checks=checks, max_rounds=1
    )
    assert (await start(runner)).success
    (rejected,) = (await runner.resume("job", message="Tidy up")).rejected_tasks
    assert "passes only with changes to the tests" in rejected.feedback


@pytest.mark.parametrize(
    ("merge", "deleted"), [(None, False), (None, True), ("--no-ff", False), ("--squash", True)]
)
async def test_a_follow_up_is_on_the_same_branch_whatever_became_of_it(repo, store, merge, deleted):
    worker = Script(own_file, own_file, FatalError("stopped"), own_file)
    lead = Script(plan(task("b"), task("c", "b")))
    runner = runner_of(worker, lead=lead, isolation=GitWorktrees(repo), store=store)
    branch = (await start(runner)).branch
    commit(repo, {"before.txt": ""})
    if merge:
        git(repo, "merge", merge, "--no-commit", branch)
    commit(repo, {"since.txt": ""})
    if deleted:
        git(repo, "branch", "-D", branch)
    await runner.resume("job", message="More")
    result = await runner.resume("job")
    assert (result.success, result.branch) == (True, branch)
    assert files_at(repo, branch).keys() >= {"a.txt", "b.txt", "c.txt"}
    assert ("since.txt" in files_at(repo, branch)) == bool(merge)
