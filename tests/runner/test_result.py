import pytest
from pydantic import BaseModel

from teamrunner import FatalError, OutputError, TeamRunResult
from tests.support.teams import Script, plan, runner_of, task

pytestmark = pytest.mark.anyio


class City(BaseModel):
    name: str
    people: int


async def test_with_synthesize_the_lead_writes_the_output_from_the_results():
    lead = Script(plan("A", "B"), "<think>hm</think>Both.")
    result = await runner_of(lead=lead, synthesize=True).run_until_done("the goal")
    assert (result.success, result.output) == (True, "Both.")
    assert all(text in lead.prompts[1] for text in ("the goal", "did A", "did B"))


async def test_the_lead_does_not_write_an_output_for_unfinished_work():
    lead = Script("All went well.")
    runner = runner_of(Script("kept", OSError()), lead=lead, synthesize=True)
    result = await runner.run_until_done("goal", tasks=["A", "B"])
    assert (result.success, result.output, lead.calls) == (False, "kept", [])


async def test_a_task_posted_while_the_lead_writes_gets_into_the_output():
    lead = Script(lambda _: runner.task_board.post("B") and "only A", "A and B")
    runner = runner_of(lead=lead, synthesize=True)
    assert (await runner.run_until_done("goal", tasks=["A"])).output == "A and B"
    assert "did B" in lead.prompts[1]


async def test_a_typed_output_is_validated_and_asked_for_again():
    lead = Script('{"name": "Oslo"}', 'Here:\n```json\n{"name": "Oslo", "people": 7}\n```')
    result = await runner_of(lead=lead).run_until_done("goal", tasks=["A"], output_type=City)
    assert result.parsed(City) == City.model_validate_json(result.output)
    assert result.parsed(City) == City(name="Oslo", people=7)
    assert "people: Field required" in lead.prompts[1]
    assert lead.calls[0].output_schema == City.model_json_schema()


@pytest.mark.parametrize(("reply", "calls"), [("{}", 3), (OSError(), 3), (FatalError("key"), 1)])
async def test_the_work_is_returned_when_the_lead_cannot_write_the_output(reply, calls):
    lead = Script(reply)
    result = await runner_of(lead=lead).run_until_done("goal", tasks=["A"], output_type=City)
    assert (result.success, result.stop_reason, result.output) == (False, "error", "did A")
    assert len(lead.calls) == calls
    with pytest.raises(OutputError, match="the run ended with"):
        result.parsed(City)


async def test_a_result_survives_json_and_holds_no_context():
    worker = Script("é\0\ud800", OSError("\udfff"))
    runner = runner_of(worker, reviewer=Script(r'{"approved": true, "feedback": "\ud800"}'))
    metadata = {"tenant": ["é", {"n": 1}]}
    result = await runner.run_until_done(
        "goal",
        tasks=[task("a"), task("b"), task("c", "b")],
        run_id="job-1",
        metadata=metadata,
        context="secret handle",
    )
    text = result.model_dump_json()
    assert TeamRunResult.model_validate_json(text) == result
    assert (result.run_id, result.metadata) == ("job-1", metadata)
    assert "secret handle" not in text
