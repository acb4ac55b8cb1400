"""Built-in agents with a workspace and no `isolation`."""

import os
from pathlib import Path

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentTeam,
    CommandCheck,
    InPlace,
    SQLiteStore,
    TeamConfig,
    TeamMemberOptions,
    TeamRunner,
    current_call,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.support.copies import LINES
from tests.support.repositories import contents_of, put
from tests.support.verified import run

pytestmark = pytest.mark.anyio


def team_on(folder, *replies, workers=1, verdict="APPROVED", tools=(), **options):
    agent = Agent(ScriptedModel(*replies), tools=tools)
    team = AgentTeam("team", TeamConfig(max_rounds=1))
    runner = TeamRunner.with_agent(team, agent, folder, **options)
    runner.add_worker("worker", TeamMemberOptions(concurrency=workers))
    runner.add_reviewer("reviewer", TeamMemberOptions(model=ScriptedModel(lambda _: verdict)))
    return runner


def results_in(request):
    return [message.text for message in request.messages if message.role == "tool"]


@pytest.mark.parametrize(("isolation", "text"), [(None, LINES), (InPlace(), "bad")])
async def test_rejected_text_stays_out_of_the_folder_unless_the_run_is_in_place(
    folder, isolation, text
):
    write = tool_call("write", path="line.txt", content="bad")
    await run(team_on(folder, write, "Done.", verdict="REJECTED: no", isolation=isolation), "a")
    assert (folder / "line.txt").read_text() == text


async def test_two_agents_that_read_a_file_and_write_it_whole_both_arrive(folder):
    have_read = {name: anyio.Event() for name in "19"}

    async def model(request):
        name, results = current_call().task.description, results_in(request)
        if not results:
            return tool_call("read", path="line.txt")
        have_read[name].set()
        for event in have_read.values():
            await event.wait()
        write = tool_call("write", path="line.txt", content=LINES.replace(name, "new"))
        return write if len(results) == 1 else "Done."

    result, _ = await run(team_on(folder, model, workers=2), "1", "9")
    assert result.success
    assert (folder / "line.txt").read_text() == LINES.replace("1", "new").replace("9", "new")


async def test_a_run_that_only_reads_copies_nothing(folder):
    stored = []

    def answer(request):
        data = Path(os.environ["XDG_DATA_HOME"])
        stored.extend([*data.glob("**/objects/*/*"), *data.glob("**/line.txt")])
        return results_in(request)[0]

    result, _ = await run(team_on(folder, tool_call("read", path="untracked.txt"), answer), "a")
    assert ("mine" in result.output, stored) == (True, [])


@pytest.mark.slow
async def test_what_the_user_edits_between_a_read_and_the_first_command_is_not_overwritten(folder):
    def overwrite(request):
        put(folder, {"line.txt": "the user's\n"})
        return tool_call("bash", command="echo stale > line.txt")

    read = tool_call("read", path="line.txt")
    result, _ = await run(team_on(folder, read, overwrite, lambda r: results_in(r)[1]), "a")
    assert '"line.txt" may have changed' in result.output
    assert (folder / "line.txt").read_text() == "the user's\n"


@pytest.mark.slow
async def test_a_tool_of_the_users_is_given_the_copy(folder):
    def save() -> None:
        """Save it."""
        put(current_call().workspace, {"saved": ""})

    before = contents_of(folder)
    runner = team_on(folder, tool_call("save"), "Done.", tools=[save], verdict="REJECTED: no")
    result, _ = await run(runner, "a")
    assert "saved" in result.rejected_tasks[0].history[0].diff
    assert contents_of(folder) == before


@pytest.mark.slow
async def test_a_journal_in_the_folder_is_out_of_the_agents_sight(folder):
    glob, store = tool_call("glob", pattern="*"), SQLiteStore(folder / "runs.db")
    result, _ = await run(team_on(folder, glob, lambda r: results_in(r)[0], store=store), "a")
    assert ("line.txt" in result.output, "runs.db" in result.output) == (True, False)


@pytest.mark.slow
async def test_a_member_with_a_folder_of_its_own_works_and_is_checked_there(folder, tmp_path):
    (own := tmp_path / "own").mkdir()

    def model(request):
        return "Done." if results_in(request) else tool_call("write", path="new", content="x")

    runner = team_on(folder, model, checks=[CommandCheck("ls new")])
    apart = runner.add_worker("worker", TeamMemberOptions(workspace=own))
    result, _ = await run(runner, {"description": "a", "assignee": apart})
    assert (result.success, result.changed_files) == (True, [])
    assert ((own / "new").exists(), (folder / "new").exists()) == (True, False)


@pytest.mark.slow
async def test_an_inner_team_works_in_the_copy_of_the_outer_task(folder):
    before = contents_of(folder)
    outer = team_on(folder, "unused", verdict="REJECTED: no")
    inner = team_on(folder, tool_call("write", path="new", content="x"), "Done.")
    outer.bind_session("worker-1", inner)
    result, _ = await run(outer, "a")
    assert "+x" in result.rejected_tasks[0].history[0].diff
    assert contents_of(folder) == before
