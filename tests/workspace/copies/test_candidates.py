"""Candidates that change files."""

import json

import pytest

from teamrunner import (
    Agent,
    CommandCheck,
    Consensus,
    FatalError,
    InPlace,
    TeamConfigError,
    TeamRunner,
    current_call,
)
from teamrunner.testing import ScriptedModel
from teamrunner.workspace.sandbox import find_sandbox
from tests.support.copies import copying, sh
from tests.support.teams import Script, task
from tests.support.verified import run, write

pytestmark = pytest.mark.anyio


def writing(*texts):
    """A worker whose candidates each write a text, and a file that only they have."""

    async def work(prompt):
        number = current_call().candidate
        assert "only" not in await sh("ls"), "a candidate sees another's work"
        return await write({"out.txt": texts[number - 1], f"only-{number}": ""})

    return work


def by_text(_, workspace):
    return (workspace / "out.txt").read_text()


async def test_each_starts_clean_and_only_the_agreed_one_lands(folder):
    runner = copying(folder, writing("a", "b", "a"), consensus=Consensus(3, key=by_text))
    result, _ = await run(runner, "a")
    assert (result.assurance, result.changed_files) == ("agreed", ["only-3", "out.txt"])


@pytest.mark.parametrize("stored", [False, True])
async def test_an_earlier_candidate_that_passed_the_checks_gets_its_files_back(
    folder, store, stored
):
    options = {"checks": [CommandCheck("grep good out.txt")], "store": store if stored else None}
    runner = copying(folder, writing("good", "bad", "bad"), consensus=Consensus(3), **options)
    result, _ = await run(runner, "a")
    assert (result.assurance, result.changed_files) == ("checked", ["only-1", "out.txt"])
    assert (folder / "out.txt").read_text() == "good"


async def test_the_reviewer_sees_each_in_turn_after_a_resume(folder, store):
    async def review(prompt):
        return "APPROVED" if await sh("cat out.txt") == "b" else "REJECTED: no"

    options = {"consensus": Consensus(3), "store": store}
    first = copying(folder, writing("a", "b"), reviewer=Script(FatalError("no credit")), **options)
    assert (await run(first, "a", run_id="r"))[0].stop_reason == "error"
    result = await copying(folder, writing(), reviewer=review, **options).resume("r")
    assert (result.assurance, result.changed_files) == ("reviewed", ["only-2", "out.txt"])


async def test_work_below_the_required_grade_stays_out_of_the_folder(folder):
    options = {"consensus": Consensus(2), "reviewer": Script("APPROVED"), "require": "agreed"}
    result, _ = await run(copying(folder, writing("a", "a"), **options), "a")
    assert (result.stop_reason, "has not landed" in result.error) == ("low_assurance", True)
    assert not (folder / "out.txt").exists()


AREA = "def area(r):\n    return math.pi * r * r\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("orders", "more", "grade"),
    [
        ("Write twice(n)", {}, "agreed"),
        ("Write twice(n)", {"run.sh": "x"}, "unverified"),
        ("Write twice(n)", {"area.py": AREA}, "unverified"),
        ("What is twice 21?", {}, "unverified"),
    ],
)
async def test_python_functions_agree_if_they_are_all_of_the_work(
    folder, require, orders, more, grade
):
    require(await find_sandbox(), "bubblewrap")
    (folder / "area.py").write_text(f"import math\n{AREA}")

    async def work(prompt):
        if not (number := current_call().candidate):
            assert "twice.py" not in await sh("ls"), "the tests' writer sees a candidate"
            return json.dumps({"tests": [f"assert twice({n}) == {n * 2}" for n in range(3)]})
        return await write({"twice.py": f"def twice(n):\n    return n * {number}\n", **more})

    result, _ = await run(copying(folder, work, consensus=Consensus(3)), orders)
    assert (result.success, result.assurance) == (True, grade)
    assert grade != "agreed" or "n * 2" in (folder / "twice.py").read_text()


@pytest.mark.parametrize(
    ("required", "attempts", "grade"), [(None, 1, "unverified"), ("agreed", 2, "agreed")]
)
async def test_agreed_work_that_conflicts_is_drawn_again_only_if_it_must_be(
    folder, required, attempts, grade
):
    async def work(prompt):
        if current_call().attempt == 1 and current_call().candidate == 2:
            (folder / "out.txt").write_text("the user's")
        return await write({"out.txt": "ours"})

    runner = copying(folder, work, consensus=Consensus(2, key=by_text), require=required)
    result, _ = await run(runner, "a")
    assert (result.success, result.rounds, result.assurance) == (True, attempts, grade)


async def test_a_task_that_changes_nothing_holds_up_no_other(folder):
    runner = copying(folder, Script("Done."), consensus=Consensus(2), require="agreed")
    result, _ = await run(runner, task("a"), task("b", "a"))
    assert (result.stop_reason, len(result.done_tasks)) == ("low_assurance", 2)


async def test_workers_in_place_cannot_be_candidates(folder):
    options = {"workspace": folder, "isolation": InPlace(), "consensus": Consensus()}
    with pytest.raises(TeamConfigError, match="needs a copy of its own"):
        await run(TeamRunner.create(Agent(ScriptedModel("x")), **options), "a")
