import anyio
import pytest

from teamrunner import Agent, AgentDefinition, BoardError, FatalError, PlanError, current_call
from teamrunner.testing import ScriptedModel
from tests.support.teams import Script, echo, ids, labelled, plan, runner_of, task

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("case", labelled("plans"), ids=lambda case: case["case"])
async def test_each_labelled_plan_is_read_as_labelled(case):
    lead = Script(case["reply"], plan("asked again"))
    result = await runner_of(lead=lead).run_until_done("goal")
    assert [t.description for t in result.done_tasks] == (case["descriptions"] or ["asked again"])


@pytest.mark.parametrize(
    "reply",
    ["It is Paris.", "{}", "[]", "null", "", None, plan({"description": {}}), plan(*"ABCD")[:-3]],
)
async def test_a_lead_with_no_plan_is_told_why_twice_and_then_the_run_raises(reply):
    lead, worker, events = Script(reply), Script("work"), []
    with pytest.raises(PlanError) as raised:
        await runner_of(worker, lead=lead).run_until_done("goal", on_event=events.append)
    reason = next(event.reason for event in events if event.type == "lead_failed")
    assert [call.attempt for call in lead.calls] == [1, 2, 3]
    assert reason in str(raised.value)
    assert reply is None or all(reason in prompt for prompt in lead.prompts[1:])
    assert not worker.prompts


async def test_an_assignee_matches_loosely_and_an_unknown_one_is_answered_with_the_names():
    lead = Script(plan(task("a", assignee="ghost")), plan(task("a", assignee=" Writer")))
    result = await runner_of({"coder": echo, "writer": echo}, lead=lead).run_until_done("goal")
    assert result.done_tasks[0].assigned_to == "writer"
    assert all(name in lead.prompts[1] for name in ("ghost", "coder", "writer"))


async def test_the_lead_sees_the_goal_and_what_each_worker_is_for():
    runner = runner_of(lead=(lead := Script(plan("A"))))
    runner.team.add_member("poet", "worker", description="rhymes on demand")
    runner.bind_session("poet", echo)
    await runner.run_until_done("a birthday card")
    assert all(text in lead.prompts[0] for text in ("a birthday card", "poet", "rhymes on demand"))


async def test_a_plan_over_max_tasks_goes_back_and_is_not_trimmed():
    lead = Script(plan("A", "B", "C"), plan("all three"))
    result = await runner_of(lead=lead, max_tasks=2).run_until_done("goal")
    assert result.output == "did all three"


async def test_the_error_of_a_lead_that_always_raises_is_the_cause():
    error = OSError("down")
    with pytest.raises(PlanError, match="down") as raised:
        await runner_of(lead=Script(error)).run_until_done("goal")
    assert raised.value.__cause__ is error


async def test_a_fatal_error_before_a_plan_is_raised_and_posted_tasks_wait_for_the_next_run():
    runner = runner_of(lead=(lead := Script(FatalError("bad key"), plan("B"))))
    runner.task_board.post("A")
    with pytest.raises(FatalError, match="bad key"):
        await runner.run_until_done("goal")
    assert len(lead.prompts) == 1
    assert (await runner.run_until_done("goal")).output == "did A\n\ndid B"


@pytest.mark.parametrize(
    "tasks", [["A", "B"], ("A", {"description": "B"}), {"tasks": ["A", "B"]}, plan("A", "B")]
)
async def test_a_ready_plan_is_run_without_asking_the_lead(tasks):
    lead = Script(plan("other"))
    result = await runner_of(lead=lead).run_until_done("goal", tasks=tasks)
    assert (ids(result.done_tasks), lead.prompts) == (["task-1", "task-2"], [])


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([], "no tasks"),
        ("Write it", "pass a list, even for one task"),
        (task("a"), "pass a list, even for one task"),
        ([task("a", "b"), task("b", "a")], "cycle"),
        ([task("a", assignee="ghost")], "ghost"),
        ([task("a", depend_on=["b"])], 'did you mean "depends_on"'),
    ],
)
async def test_a_bad_ready_plan_raises_and_leaves_the_board_unused(tasks, message):
    runner = runner_of()
    with pytest.raises(PlanError, match=message):
        await runner.run_until_done("goal", tasks=tasks)
    await runner.run_until_done("goal", tasks=["A"])
    assert len(runner.task_board) == 1


async def test_the_lead_sees_posted_tasks_and_can_build_on_them():
    runner = runner_of(lead=(lead := Script(plan(task("b", "a")))))
    runner.task_board.post("dig the hole", id="a")
    assert ids((await runner.run_until_done("goal")).done_tasks) == ["a", "b"]
    assert "dig the hole" in lead.prompts[0]


async def test_posted_tasks_continue_from_where_they_are():
    runner = runner_of(reviewer=(reviewer := Script("APPROVED")))
    board = runner.task_board
    for name in "abcd":
        board.post(name, id=name)
    for _ in range(3):
        board.claim("someone")
    board.complete("a", "done before")
    board.approve("a")
    board.complete("b", "in review before")
    result = await runner.run_until_done("goal")
    assert result.output.split("\n\n") == ["done before", "in review before", "did c", "did d"]
    assert (len(reviewer.prompts), result.rounds) == (3, 1)


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_task_posted_during_a_run_is_done_in_it(in_thread):
    def post():
        assert runner.task_board.post("B", depends_on=[current_call().task.id]) == "task-2"
        with pytest.raises(BoardError, match="max_tasks"):
            runner.task_board.post("C")
        with pytest.raises(BoardError, match="a run owns"):
            runner.task_board.claim("someone")
        return "posted"

    worker = Script(lambda _: anyio.to_thread.run_sync(post) if in_thread else post(), echo)
    runner = runner_of(worker, max_tasks=2)
    assert (await runner.run_until_done("goal", tasks=["A"])).output == "posted\n\ndid B"


@pytest.mark.parametrize(
    ("model", "goal", "is_one"),
    [
        ("local/small", "Write a Python function that sorts", True),
        ("local/small", "Write three functions that sort", False),
        ("openai/large", "Write a Python function that sorts", False),
    ],
)
async def test_a_small_lead_is_asked_for_one_task_for_one_function_and_for_new_ids(
    model, goal, is_one
):
    lead, worker = ScriptedModel(lead=[plan(task("7")), plan(task("8"))]), Script("", "sorted")
    lead.model = model
    session = Agent(lead).session_for_agent(None, AgentDefinition("lead"))
    await runner_of(worker, lead=session, max_rounds=1, max_replans=1).run_until_done(goal)
    first, again = (request.output_schema["properties"]["tasks"] for request in lead.requests)
    assert (first["maxItems"] == 1, again["maxItems"] == 1) == (is_one, is_one)
    assert again["items"]["properties"]["id"]["minimum"] == 8
    assert '{"id":8,' in lead.requests[1].messages[0].text
    assert worker.prompts[1].startswith("Do all of this goal")
