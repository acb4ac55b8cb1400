"""An agent cannot overwrite a change that it has not seen."""

import json
import os

import anyio
import pytest

from teamrunner import AgentDefinition, FatalError, Permissions, SQLiteStore, TeamRunner
from teamrunner.agents.toolset import AgentTools
from teamrunner.calls.executor import Resources
from tests.support.agent_runs import agent_for, run_tasks, runner_for, session_for
from tests.support.model_server import ModelServer
from tests.support.tool_scripts import bash, edit, fill, read, script, work, write

pytestmark = pytest.mark.anyio

SHELL = Permissions(allow=["bash"])


@pytest.mark.parametrize("change", [write("./a", "mine\n"), edit("link", "one", "mine")])
@pytest.mark.parametrize("between", [[], [bash("true")]])
async def test_a_changed_file_must_be_read_again(tmp_path, change, between):
    def theirs(_):
        fill(tmp_path, {"a": "one\ntheirs\n"})

    def untouched(said):
        assert "has changed since you read it" in said
        assert (tmp_path / "a").read_text() == "one\ntheirs\n"

    fill(tmp_path, {"a": "one\n"})
    (tmp_path / "link").symlink_to("a")
    steps = [read("a"), theirs, *between, change, untouched, read("a"), change]
    await work(tmp_path, *steps, permissions=SHELL)
    assert (tmp_path / "a").read_text().startswith("mine\n")


async def test_a_file_that_came_or_went_has_changed(tmp_path):
    fill(tmp_path, {"old": ""})
    results = await work(
        tmp_path,
        *(read("old"), read("new"), lambda _: os.rename(tmp_path / "old", tmp_path / "new")),
        *(write("old", "x"), write("new", "x"), read("old"), write("old", "x")),
    )
    assert ["has changed" in said for said in results[2:]] == [True, True, False, False]


async def test_its_own_work_and_a_new_time_stamp_are_no_change(tmp_path):
    fill(tmp_path, {"a": "1\n"})
    await work(
        tmp_path,
        *(
            read("a"),
            lambda _: fill(tmp_path, {"a": "1\n"}),
            write("a", "2\n"),
            edit("a", "2", "3"),
        ),
        *(bash("echo 4 > a; false"), edit("a", "4", "5")),
        permissions=SHELL,
    )
    assert (tmp_path / "a").read_text() == "5\n"


async def said(toolbox, call):
    return (await toolbox.run(call[0], json.dumps(call[1]))).text


async def test_another_agents_write_during_a_command_is_not_taken_for_the_commands(tmp_path):
    fill(tmp_path, {"a": "one"})
    os.mkfifo(tmp_path / "pipe")
    tools = await AgentTools((), SHELL, None, False).open(
        AgentDefinition("a"), tmp_path, Resources()
    )
    mine, theirs = tools.toolbox(tmp_path), tools.toolbox(tmp_path)
    await said(mine, read("a"))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(said, mine, bash("cat pipe"))
        async with await anyio.open_file(tmp_path / "pipe", "w"):
            await said(theirs, write("a", "theirs"))
    assert "has changed" in await said(mine, write("a", "mine"))


async def test_what_was_read_goes_with_the_call_to_its_copy(tmp_path):
    def theirs(_):
        fill(tmp_path, {"b": "2"})

    fill(tmp_path, {"a": "1", "b": "1"})
    steps = [read("a"), read("b"), theirs, write("a", "3"), write("a", "3"), write("b", "3")]
    with ModelServer(script(results := [], *steps)) as server:
        await run_tasks(runner_for(agent_for(server), tmp_path))
    assert results[2].startswith('Not run: "b" may have changed')
    assert "has changed" in results[4]
    assert [(tmp_path / name).read_text() for name in "ab"] == ["3", "2"]


@pytest.mark.slow
async def test_what_was_read_is_remembered_through_any_number_of_resumes(tmp_path):
    def stop() -> None:
        raise FatalError("stopped")

    fill(folder := tmp_path / "work", {"a": "one", "b": "one"})
    # The first write is not run, since the copy that it makes has another "a".
    steps = [read("a"), read("b"), ("stop", {}), write("b", "new"), write("b", "new")]
    steps += [("stop", {}), write("a", "mine")]
    with ModelServer(script(results := [], *steps)) as server:
        team = runner_for(agent_for(server)).team
        runner = TeamRunner(team, store=SQLiteStore(tmp_path / "runs.db"))
        runner.bind_session("worker-1", session_for(server, folder, tools=[stop]))
        await runner.run_until_done("Goal", tasks=["Do it"], run_id="run")
        fill(folder, {"a": "theirs"})
        await runner.resume("run")
        assert (await runner.resume("run")).success
    assert "has changed since you read" in results[-1]
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"a": "theirs", "b": "new"}
