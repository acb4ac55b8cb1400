"""The built-in reviewer: the evidence that it must quote, and its shell."""

import pytest

from teamrunner import Agent, AgentTeam, InPlace, Permissions, TeamConfig, TeamRunner
from teamrunner.testing import ScriptedModel, tool_call
from teamrunner.workspace import sandbox
from tests.support.teams import Script, plan, task

pytestmark = pytest.mark.anyio
GOAL = "Give one tip for sleeping and one for saving money."
TIP = "**Tip:** Keep a “regular” bedtime,\neven at weekends."
SLEEP, MONEY = "Give one tip for sleeping", "Give one tip for saving money"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def verdict(approved, *findings):
    evidence = [dict(zip(("requirement", "met", "result_says"), f, strict=True)) for f in findings]
    return {"feedback": "So.", "evidence": evidence, "approved": approved}


async def reviewed(model, result=TIP, folder=None, *, rules=None, **options):
    """Return the first event that ends a review of the first task."""
    team, events = AgentTeam("team", TeamConfig(max_rounds=1)), []
    runner = TeamRunner.with_agent(team, Agent(model, permissions=rules), folder, **options)
    team.add_member("worker", "worker")
    runner.bind_session("worker", Script(result))
    runner.add_reviewer("reviewer")
    tasks = [task("a", description=SLEEP), task("b", "a", description=MONEY)]
    await runner.run_until_done(GOAL, tasks=tasks, on_event=events.append)
    return next(e for e in events if e.type in ("task_approved", "task_rejected", "review_failed"))


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (verdict(True, (SLEEP, True, 'tip: keep a "regular" bedtime, even at')), "task_approved"),
        (verdict(True, (SLEEP, True, "Keep a ... at weekends")), "task_approved"),
        (verdict(True, (SLEEP, True, SLEEP), (SLEEP, True, "bedtime")), "task_approved"),
        (verdict(True, (SLEEP, True, "bedtime"), (MONEY, False, "")), "task_approved"),
        ("APPROVED", "task_approved"),
        (verdict(True, (SLEEP, True, "bedtime"), (SLEEP, True, "Drink milk")), "is not in the"),
        (verdict(True, (SLEEP, True, SLEEP)), "copies nothing"),
        (verdict(True, (SLEEP, True, "...")), "copies nothing"),
        (verdict(True), "copies nothing"),
        (verdict(True, (SLEEP, False, "bedtime")), "is not met"),
        (verdict(True, (SLEEP, "yes", "bedtime")), "needs"),
        (verdict(False, ("a tip for sleeping", False, "even at weekends")), "task_rejected"),
        (verdict(False, (SLEEP, False, "")), "task_rejected"),
        (verdict(False, (SLEEP, False, "N/A")), "task_rejected"),
        (verdict(True, (SLEEP, True, "bedtime"), ("Is sound advice", False, "")), "is not met"),
        (verdict(False, (SLEEP, True, "bedtime")), "names no requirement"),
        (verdict(False, (MONEY, False, "")), "does not ask for"),
        (verdict(False, ("Cite a medical study", False, "")), "does not ask for"),
        (verdict(False, (SLEEP, False, "Drink coffee")), "is not in the"),
    ],
)
async def test_a_verdict_stands_only_on_its_evidence(reply, outcome):
    event = await reviewed(ScriptedModel(reply))
    assert outcome in (event.reason if event.type == "review_failed" else event.type)


async def test_the_worker_is_told_what_a_rejection_rests_on():
    event = await reviewed(ScriptedModel(verdict(False, (SLEEP, False, "at weekends"))))
    assert event.feedback == f"So.\nNot met: {SLEEP}\n  See: at weekends"


@pytest.mark.parametrize(("approved", "ending"), [(False, "max_rounds"), (True, "error")])
async def test_only_a_rejection_stands_with_no_evidence_at_the_last_try(approved, ending):
    model = ScriptedModel(TIP, reviewer=verdict(approved, (SLEEP, approved, "Drink coffee")))
    runner = TeamRunner.create(model, config=TeamConfig(max_rounds=1))
    result = await runner.run_until_done(GOAL, tasks=[SLEEP])
    assert (result.stop_reason, result.usage.calls) == (ending, 4)


async def test_a_leads_only_task_is_the_whole_goal_for_worker_and_reviewer():
    model = ScriptedModel(TIP, lead=plan(task(SLEEP)), reviewer=verdict(False, (MONEY, False, "")))
    runner = TeamRunner.create(model, config=TeamConfig(max_rounds=1))
    assert (await runner.run_until_done(GOAL)).stop_reason == "max_rounds"
    _, work, review = (request.messages[0].text for request in model.requests)
    assert work.startswith("Do all of this goal")
    assert "task was all of that goal" in review


@pytest.mark.parametrize("name", ["local/medium", "openai/large"])
async def test_only_a_local_model_is_held_to_the_results_own_lines(name):
    model = ScriptedModel("APPROVED")
    model.model = name
    await reviewed(model, "Sleep well. Rise early.")
    evidence = model.requests[0].output_schema["properties"]["evidence"]
    quotes = evidence["items"]["properties"]["result_says"].get("enum")
    assert quotes == (["Sleep well.", "Rise early.", ""] if "local" in name else None)
    assert evidence["maxItems"] == 3


async def no_sandbox():
    return None


def running(command, quote):
    return ScriptedModel(tool_call("bash", command=command), verdict(True, (SLEEP, True, quote)))


@pytest.mark.slow
async def test_it_runs_code_with_no_workspace_and_quotes_the_output(require):
    require(await sandbox.find_sandbox(), "bubblewrap")
    model = running("python3 -c 'import result; print(result.f(1234))'", "2468")
    event = await reviewed(model, "Here:\n```python\ndef f(n): return 2 * n\n```")
    assert event.type == "task_approved"


@pytest.mark.slow
@pytest.mark.parametrize(("isolation", "said"), [(None, "1234"), (InPlace(), "Read-only")])
async def test_nothing_that_it_writes_reaches_the_folder(require, tmp_path, isolation, said):
    require(await sandbox.find_sandbox(), "bubblewrap")
    (folder := tmp_path / "work").mkdir()
    (folder / "kept").write_text("mine")
    model = running("echo $((617 * 2)) > kept && cat kept", said)
    assert (await reviewed(model, folder=folder, isolation=isolation)).type == "task_approved"
    assert (folder / "kept").read_text() == "mine"


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize("rules", [None, Permissions(ask=["bash"]), Permissions(deny=["bash"])])
async def test_it_has_no_shell_that_needs_a_yes(monkeypatch, tmp_path, rules, in_folder):
    if rules is None:
        monkeypatch.setattr(sandbox, "find_sandbox", no_sandbox)
    model = ScriptedModel("APPROVED")
    await reviewed(model, "def f(): pass", tmp_path if in_folder else None, rules=rules)
    assert "bash" not in [tool.name for tool in model.requests[0].tools]


async def test_with_neither_a_copy_nor_a_sandbox_it_has_no_shell(monkeypatch, tmp_path):
    monkeypatch.setattr(sandbox, "find_sandbox", no_sandbox)
    model, rules = ScriptedModel("APPROVED"), Permissions(allow=["bash"])
    await reviewed(model, folder=tmp_path, rules=rules, isolation=InPlace())
    assert "bash" not in [tool.name for tool in model.requests[0].tools]
