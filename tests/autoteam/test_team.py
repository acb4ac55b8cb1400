"""`Team` and its formations."""

import anyio
import pytest

from teamrunner import (
    Agent,
    AgentDefinition,
    Budget,
    InPlace,
    PlanError,
    SQLiteStore,
    Team,
    TeamConfig,
    TeamConfigError,
    TeamFormation,
    TeamResult,
    TeamRole,
    Verdict,
    current_call,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.autoteam.rosters import Model, builder, plan_of, text_of
from tests.support.model_server import ModelServer
from tests.support.teams import Script, plan, task

pytestmark = pytest.mark.anyio
PARALLEL, SEQUENTIAL, HIERARCHICAL = TeamFormation
APPROVED = '{"feedback": "fine", "approved": true}'


def team_of(formation, **members):
    made = Team.builder().mission("the mission").formation(formation)
    for id_, executor in members.items():
        made.member(executor, id_ if id_ in ("lead", "reviewer") else TeamRole.MEMBER, id=id_)
    return made


async def generated(formation, graph, lead=None, without=()):
    model = Model()
    made = team_of(formation)
    for agent in (await builder(model).build(plan_of(graph, lead))).agents:
        if agent.id not in without:
            made.member(agent, TeamRole.MEMBER)
    return made, model


def prompts_by_agent(model):
    return {asked.system[len("You are ")]: text_of(asked) for asked in model.asked["work"]}


async def test_in_parallel_every_member_gets_the_task_at_once_and_no_result():
    together = anyio.Event()

    async def meet(prompt):
        if a.prompts and lead.prompts:
            together.set()
        await together.wait()
        return "met"

    a, lead = Script(meet), Script(meet)
    outcome = await team_of(PARALLEL, a=a, lead=lead).build().execute("the task")

    for prompt in (*a.prompts, *lead.prompts):
        assert "<task>\nthe task\n</task>" in prompt
        assert "the mission" in prompt
        assert "<done>" not in prompt
    assert (outcome.success, outcome.output, outcome.usage.calls) == (True, "met\n\nmet", 2)
    assert outcome.member_results == {"a": "met", "lead": "met"}
    assert TeamResult.model_validate_json(outcome.model_dump_json()) == outcome


async def test_in_parallel_a_failure_leaves_the_others_their_work():
    made = team_of(PARALLEL, a=Script("A"), b=Script(OSError("down")), c=Script("C"))
    outcome = await made.build().execute("the task")
    assert (outcome.success, outcome.output) == (False, "A\n\nC")
    assert outcome.member_results == {"a": "A", "c": "C"}
    assert outcome.member_errors == {"b": "OSError: down"}


async def test_in_parallel_a_generated_member_waits_for_those_that_it_needs():
    made, model = await generated(PARALLEL, {"a": "", "b": "", "c": "a"})
    assert (await made.build().execute("the task")).success
    prompts = prompts_by_agent(model)
    assert "work of a" in prompts["c"]
    assert "work of b" not in prompts["c"]
    assert "work of" not in prompts["a"] + prompts["b"]
    assert "fits your role: role of c" in prompts["c"]


async def test_in_parallel_a_failure_holds_back_only_those_that_need_it():
    made, model = await generated(PARALLEL, {"a": "", "b": "", "c": "a"})
    model.work = lambda request: OSError("down") if request.system == "You are a." else "done"
    outcome = await made.build().execute("the task")
    assert prompts_by_agent(model).keys() == {"a", "b"}
    assert (outcome.member_results, list(outcome.member_errors)) == ({"b": "done"}, ["a"])
    assert [each.id for each in outcome.run.unfinished_tasks] == ["c"]


async def test_the_order_through_a_member_that_is_left_out_is_kept():
    made, model = await generated(PARALLEL, {"a": "", "b": "a", "c": "b"}, without="b")
    await made.build().execute("the task")
    assert "work of a" in prompts_by_agent(model)["c"]


async def test_agents_of_two_builds_wait_only_for_their_own():
    made, _ = await generated(PARALLEL, {"a": "", "b": "a"})
    for agent in (await builder(Model()).build(plan_of({"a": "b", "b": ""}))).agents:
        made.member(agent)
    done = (await made.build().execute("the task")).run.done_tasks
    assert {each.id: each.depends_on for each in done} == {
        "a": [],
        "b": ["a"],
        "b-2": [],
        "a-2": ["b-2"],
    }


async def test_in_sequence_each_gets_the_result_before_and_the_last_is_the_output():
    a, b, c = Script("first"), Script("second"), Script("third")
    outcome = await team_of(SEQUENTIAL, a=a, b=b, c=c).build().execute("the task")
    assert all("<task>\nthe task\n</task>" in each.prompts[0] for each in (a, b, c))
    assert "<done>" not in a.prompts[0]
    assert "first" in b.prompts[0]
    assert "second" in c.prompts[0]
    assert "first" not in c.prompts[0]
    assert outcome.output == "third"
    assert outcome.member_results == {"a": "first", "b": "second", "c": "third"}


async def test_in_sequence_a_generated_member_also_reads_the_earlier_ones_that_it_needs():
    made, model = await generated(SEQUENTIAL, {"a": "", "b": "", "c": "", "d": "ac"})
    await made.build().execute("the task")
    prompt = prompts_by_agent(model)["d"]
    assert [prompt.count(f"work of {id_}") for id_ in "abc"] == [1, 0, 1]


async def test_in_sequence_final_checks_judge_the_output_and_not_an_earlier_draft(tmp_path):
    seen = []

    async def has_price(output, workspace):
        seen.append(output)
        return Verdict("$5" in output, "")

    made = team_of(SEQUENTIAL, a=Script("a $5 draft"), b=Script("no price", "only $5"))
    team = made.build(final_checks=[has_price], store=SQLiteStore(tmp_path / "runs.db"))
    lost = await team.execute("the task")
    await team.execute("the task", run_id="resumed", budget=Budget(max_calls=1))
    kept = await team.execute("the task", run_id="resumed", budget=Budget(max_calls=5))

    assert (lost.success, lost.run.stop_reason, kept.success) == (False, "checks_failed", True)
    assert seen == [lost.output, kept.output] == ["no price", "only $5"]


async def test_in_sequence_a_failure_is_retried_and_then_stops_those_after_it():
    b, c = Script(OSError("down")), Script("third")
    made = team_of(SEQUENTIAL, a=Script("first"), b=b, c=c).config(TeamConfig(max_rounds=2))
    outcome = await made.build().execute("the task")
    assert (len(b.prompts), c.prompts) == (2, [])
    assert (outcome.success, outcome.output) == (False, "first")
    assert outcome.member_errors == {"b": "OSError: down"}


async def test_in_a_hierarchy_the_lead_plans_the_others_work_and_the_lead_writes():
    lead = Script(plan(task("dig", assignee="a"), task("build", "dig", assignee="b")), "final")
    a, b = Script("a hole"), Script("a house")
    made = team_of(HIERARCHICAL, a=a, lead=lead).member(b, id="b", description="builds")
    outcome = await made.build().execute("the task")

    for words in ("the task", "the mission", "b: builds"):
        assert words in lead.prompts[0]
    assert "<task>\ndig\n</task>" in a.prompts[0]
    assert "a hole" in b.prompts[0]
    assert "a hole" in lead.prompts[1]
    assert "a house" in lead.prompts[1]
    assert outcome.output == "final"
    assert outcome.member_results == {"a": "a hole", "b": "a house", "lead": "final"}


async def test_in_a_hierarchy_a_failure_keeps_the_other_work_and_the_lead_writes_nothing():
    lead = Script(plan(task("x", assignee="a"), task("y", assignee="b"), task("z", "x")))
    made = team_of(HIERARCHICAL, lead=lead, a=Script(OSError("down")), b=Script("B"))
    outcome = await made.build().execute("the task")
    assert (outcome.success, outcome.output, len(lead.prompts)) == (False, "B", 1)
    assert (outcome.member_results, outcome.member_errors) == ({"b": "B"}, {"a": "OSError: down"})


async def test_a_lead_that_fails_raises_before_any_work_and_keeps_the_work_after_it():
    with pytest.raises(PlanError, match="down"):
        await team_of(HIERARCHICAL, lead=Script(OSError("down")), a=Script()).build().execute("x")
    made = team_of(HIERARCHICAL, lead=Script(plan("dig"), OSError("down")), a=Script("A"))
    outcome = await made.build().execute("the task")
    assert (outcome.success, outcome.output, outcome.member_results) == (False, "A", {"a": "A"})
    assert "down" in outcome.run.error


async def test_work_that_could_not_be_reviewed_is_among_the_errors():
    made = team_of(SEQUENTIAL, a=Script("A"), b=Script("B"), reviewer=Script(OSError("down")))
    outcome = await made.build().execute("the task")
    assert (outcome.success, outcome.member_results) == (False, {})
    assert list(outcome.member_errors) == ["a"]
    assert "down" in outcome.member_errors["a"]


@pytest.mark.parametrize(
    ("formation", "output"), [(PARALLEL, "A\n\nB"), (SEQUENTIAL, "B"), (HIERARCHICAL, "A")]
)
async def test_a_stored_task_is_resumed_and_repeats_no_call(formation, output, tmp_path):
    replies = [plan("dig"), "A"] if formation is HIERARCHICAL else ["A"]
    a, b = Script(*replies), Script("B")
    outcomes = []
    for calls in (1, 5, 5):
        team = team_of(formation, a=a, b=b).build(store=SQLiteStore(tmp_path / "runs.db"))
        outcomes.append(await team.execute("x", run_id="one", budget=Budget(max_calls=calls)))
    assert [each.success for each in outcomes] == [False, True, True]
    assert outcomes[1].output == outcomes[2].output == output
    assert (len(a.prompts), len(b.prompts)) == (len(replies), 1)


@pytest.mark.parametrize(
    ("by_role", "by_plan", "leader"), [(True, "b", "lead"), (False, "b", "b"), (False, None, "a")]
)
async def test_the_lead_is_chosen_by_role_then_by_plan_then_by_place(by_role, by_plan, leader):
    made, model = await generated(HIERARCHICAL, {"a": "", "b": "", "c": "", "d": "c"}, by_plan)
    if by_role:
        session = Agent(model).session_for_agent(None, AgentDefinition("lead", "", "You are lead."))
        made.member(session, TeamRole.LEAD)
    outcome = await made.build().execute("the task")
    assert model.asked["lead"][0].system == f"You are {leader}."
    assert "d: Needs the results of c." in text_of(model.asked["lead"][0])
    assert outcome.member_results[leader] == outcome.output == "all put together"


async def test_a_lone_member_works_even_in_a_hierarchy():
    outcome = await team_of(HIERARCHICAL, lead=Script("alone")).build().execute("the task")
    assert (outcome.success, outcome.output) == (True, "alone")


@pytest.mark.parametrize("formation", TeamFormation)
async def test_a_reviewer_reviews_in_any_formation(formation):
    reviewer = Script('{"feedback": "too short", "approved": false}', APPROVED)
    a, first = Script("draft", "mended"), {}
    if formation is HIERARCHICAL:
        first = {"b": Script(plan("write"), "mended")}
    outcome = await team_of(formation, reviewer=reviewer, **first, a=a).build().execute("the task")
    assert "too short" in a.prompts[1]
    assert (outcome.success, outcome.output, outcome.member_errors) == (True, "mended", {})
    assert "reviewer" not in outcome.member_results


async def test_a_formation_has_the_engines_budgets_events_and_context():
    b, events = Script("B"), []
    team = team_of(SEQUENTIAL, a=Script("A"), b=b).build(budget=Budget(max_calls=1))
    outcome = await team.execute("the task", on_event=events.append)
    assert (outcome.run.stop_reason, outcome.output, b.prompts) == ("budget", "A", [])
    assert events[-1].stop_reason == "budget"
    assert (await team.execute("the task", budget=Budget(max_calls=2), context="tenant")).success
    assert b.calls[0].context == "tenant"


async def test_members_are_named_after_themselves_and_may_outnumber_max_tasks():
    async def poet(prompt):
        return "verse"

    made = team_of(PARALLEL).config(TeamConfig(max_tasks=1))
    for executor in (poet, poet, Script("x"), lambda prompt: poet(prompt)):
        made.member(executor)
    outcome = await made.build().execute("the task")
    assert list(outcome.member_results) == ["poet", "poet-2", "script", "member"]


async def test_a_started_team_keeps_its_connection_until_it_is_closed():
    with ModelServer("done") as server:
        agent = Agent("openai/mock", base_url=server.url)
        team = team_of(PARALLEL, a=agent.session_for_agent(None, AgentDefinition("a"))).build()
        async with team:
            await team.start()
            await team.execute("one")
            assert server.open_connections == 1
        await server.until(lambda: server.open_connections == 0)
        await team.aclose()
        with pytest.raises(TeamConfigError, match="closed"):
            await team.execute("two")
        async with team:
            assert (await team.execute("three")).success


async def test_your_own_executor_is_never_opened_or_closed():
    class Own(Script):
        __aenter__ = __aexit__ = aclose = start = pytest.fail

    async with team_of(PARALLEL, a=Own("A")).build() as team:
        assert (await team.execute("the task")).success


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda one: Team.builder().member(one).build(), "no mission"),
        (lambda one: Team.builder().mission(" "), "the mission is empty"),
        (lambda one: team_of(PARALLEL).build(), "nobody to do the work"),
        (lambda one: team_of(PARALLEL, reviewer=one).build(), "nobody to do the work"),
        (lambda one: team_of("paralel"), 'did you mean "parallel"'),
        (lambda one: team_of(PARALLEL).member(one, "boss"), 'no role "boss"'),
        (lambda one: team_of(PARALLEL).member("text"), "must be an async function"),
        (lambda one: team_of(PARALLEL, a=one).member(one, id="a"), "already has a member"),
        (lambda one: team_of(HIERARCHICAL, lead=one).member(one, "lead").build(), "all leads"),
        (
            lambda one: team_of(PARALLEL, a=one).config(TeamConfig(synthesize=True)).build(),
            "use the hierarchical formation",
        ),
        (
            lambda one: team_of(HIERARCHICAL, a=one).config(TeamConfig(max_replans=1)).build(),
            "max_replans needs a lead; use the hierarchical formation, with two members",
        ),
        (
            lambda one: team_of(PARALLEL, a=one).build().execute("x", output_type=TeamResult),
            "output_type needs a lead; use the hierarchical formation",
        ),
        (lambda one: team_of(PARALLEL, a=one).build().execute("x" * 100_000), "with the mission"),
        (lambda one: team_of(PARALLEL, a=one).build().execute(""), "the task is empty"),
        (lambda one: team_of(PARALLEL, a=one).build().execute("x", tasks=["y"]), "use TeamRunner"),
    ],
)
async def test_a_wrong_set_up_raises_before_any_call(start, message):
    one = Script("done")
    with pytest.raises(TeamConfigError, match=message):
        await start(one)
    assert one.prompts == []


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("in_place", [False, True])
async def test_only_accepted_work_reaches_a_teams_workspace(tmp_path, in_place):
    (folder := tmp_path / "work").mkdir()

    def writer(name):
        call = tool_call("write", path=name, content="text")
        return Agent(ScriptedModel(call, "written")).session_for_agent(
            folder, AgentDefinition(name)
        )

    async def reviewer(prompt):
        return APPROVED if current_call().task.id == "good" else "REJECTED: no"

    made = team_of(SEQUENTIAL, good=writer("good"), bad=writer("bad"), reviewer=reviewer)
    team = made.config(TeamConfig(max_rounds=1)).build(isolation=InPlace() if in_place else None)
    result = await team.execute("Write")
    assert result.changed_files == ([] if in_place else ["good"])
    assert {file.name for file in folder.iterdir()} == ({"good", "bad"} if in_place else {"good"})


async def test_a_team_that_waits_says_so_and_continues_with_the_answer(tmp_path):
    async def asking(prompt):
        return await current_call().ask("Which?")

    store = SQLiteStore(tmp_path / "runs.db")
    team = Team.builder().mission("Choose").member(asking).build(store=store)
    result = await team.execute("A colour", run_id="job")
    assert (result.waiting, [each.text for each in result.questions]) == (True, ["Which?"])
    await store.answer("job", result.questions[0].id, "Blue")
    result = await team.execute("A colour", run_id="job")
    assert (result.waiting, result.output) == (False, "Blue")
