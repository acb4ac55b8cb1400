"""The spans of a run, as the OpenTelemetry SDK exports them."""

import json
import subprocess
import sys

import anyio
import httpx
import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai
from opentelemetry.semconv.attributes import error_attributes, server_attributes
from opentelemetry.trace import SpanKind, StatusCode

from teamrunner import (
    Agent,
    FatalError,
    LLMError,
    PlanError,
    Price,
    SQLiteStore,
    TeamConfigError,
    Verdict,
    current_call,
    llm_client,
)
from teamrunner.integrations.otel import MAX_TEXT_CHARS, tracing
from teamrunner.testing import ScriptedExecutor, ScriptedModel, record, replay, tool_call
from tests.support import verified
from tests.support.agent_runs import APPROVAL, REJECTION, agent_for, run_tasks, runner_for
from tests.support.model_calls import KEY
from tests.support.model_server import ModelServer, Reply
from tests.support.teams import echo, hang, plan, runner_of

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class Spans(SpanProcessor):
    def __init__(self):
        self.exporter, self.started = InMemorySpanExporter(), 0
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.provider.add_span_processor(self)
        self.tracer = self.provider.get_tracer("test")

    def on_start(self, span, parent_context=None):
        self.started += 1

    def __iter__(self):
        return iter(sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time))

    def named(self, name):
        return [span for span in self if span.name == name]

    def tree(self, parent=None, indent=""):
        lines = []
        for span in self:
            if (span.parent and span.parent.span_id) == parent:
                error = span.attributes.get("error.type")
                assert bool(error) == (span.status.status_code is StatusCode.ERROR)
                note = " (cancelled)" if span.attributes.get("teamrunner.cancelled") else ""
                lines.append(f"{indent}{span.name}{f' ({error})' if error else note}")
                lines += self.tree(span.context.span_id, indent + "  ")
        return lines


@pytest.fixture
def spans(caplog):
    """After each test, every span has ended once, and the SDK has had nothing to complain of."""
    yield (spans := Spans())
    assert spans.started == len(list(spans))
    assert not [r for r in caplog.get_records("call") if r.name.startswith("opentelemetry")]


async def whole_run(spans, **options):
    """A lead, a worker with a tool, and a reviewer who rejects once. Every text says "private"."""

    def look_up(word: str) -> str:
        """Look up a private word."""
        with spans.tracer.start_as_current_span("database"):
            return f"private meaning {KEY}"

    answers = [
        plan("A private task"),
        Reply(tool_calls=[("look_up", {"word": "private"}), ("private_tool", {})]),
        "A private draft",
        REJECTION.replace("again", "a private one"),
        Reply("A private result", input_tokens=100, cached_tokens=40),
        APPROVAL,
    ]
    with ModelServer(answers) as server, tracing(spans.provider, **options):
        agent = agent_for(server, tools=[look_up], price=Price(1, 2), temperature=0.5)
        runner = runner_for(agent)
        runner.add_lead("lead"), runner.add_reviewer("reviewer")
        with spans.tracer.start_as_current_span("request"):
            return await runner.run_until_done(f"A private goal {KEY}")


async def test_the_tree_of_a_run_lies_under_the_callers_span(spans):
    await whole_run(spans)
    tree = spans.tree()
    tools, tree[7:10] = tree[7:10], []
    assert tree == [
        "request",
        "  invoke_workflow team",
        "    invoke_agent lead",
        "      chat mock",
        "    task",
        "      invoke_agent worker-1",
        "        chat mock",
        "        chat mock",
        "      invoke_agent reviewer",
        "        chat mock",
        "      invoke_agent worker-1",
        "        chat mock",
        "      invoke_agent reviewer",
        "        chat mock",
    ]
    known = ["        execute_tool look_up", "          database"]
    unknown = ["        execute_tool unknown (tool_error)"]
    assert tools in (known + unknown, unknown + known)
    by_id = {span.context.span_id: span for span in spans}
    for span in spans:
        assert not span.parent or span.end_time <= by_id[span.parent.span_id].end_time


@on_asyncio
async def test_attributes_say_who_did_what_at_what_cost(spans):
    result = await whole_run(spans)
    chat = spans.named("chat mock")[4]
    assert chat.kind is SpanKind.CLIENT
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "mock",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 40,
        "server.address": "127.0.0.1",
        "server.port": chat.attributes["server.port"],
        "teamrunner.cost_usd": result.done_tasks[0].history[1].usage.cost_usd,
    }
    (run,), (task,) = spans.named("invoke_workflow team"), spans.named("task")
    assert run.attributes["gen_ai.usage.input_tokens"] == result.usage.input_tokens
    assert run.attributes["teamrunner.stop_reason"] == "done"
    assert dict(task.attributes) == {
        "teamrunner.run.id": result.run_id,
        "teamrunner.task.id": "task-1",
        "teamrunner.task.status": "done",
        "teamrunner.task.attempts": 2,
        "teamrunner.task.assurance": "reviewed",
    }
    reviews = [span.attributes for span in spans.named("invoke_agent reviewer")]
    verdicts = [(each["teamrunner.attempt"], each["teamrunner.passed"]) for each in reviews]
    assert verdicts == [(1, False), (2, True)]


async def test_a_calls_span_has_the_ids_that_its_events_have(spans):
    runner = runner_of(reviewer=ScriptedExecutor("REJECTED: again", "APPROVED"), concurrency=2)
    with tracing(spans.provider):
        _, events = await run_tasks(runner, "a", "b")
    calls = [span.attributes for span in spans if span.name.startswith("invoke_agent")]
    ids = {(each["teamrunner.call.id"], each["teamrunner.attempt.id"]) for each in calls}
    assert ids == {(event.call, event.attempt_id) for event in events if event.call}
    assert len(ids) == 8


@on_asyncio
async def test_every_name_is_ours_or_one_of_the_conventions(spans):
    await whole_run(spans, content=True)
    modules = (gen_ai, error_attributes, server_attributes)
    known = {value for each in modules for name, value in vars(each).items() if name.isupper()}
    used = {key for span in spans for key in span.attributes if not key.startswith("teamrunner.")}
    assert len(used) > 15
    assert used <= known
    for span in spans:
        if operation := span.attributes.get(gen_ai.GEN_AI_OPERATION_NAME):
            assert operation in [each.value for each in gen_ai.GenAiOperationNameValues]
            assert span.name.startswith(f"{operation} ")


@on_asyncio
async def test_no_text_leaves_unless_it_is_asked_for(spans):
    await whole_run(spans)
    with tracing(spans.provider):
        await run_tasks(runner_of(ScriptedExecutor(ValueError("private"), FatalError("private"))))
        await run_tasks(runner_for(Agent(ScriptedModel(LLMError("private")))))
    assert not [span.name for span in spans if "private" in span.to_json()]


@on_asyncio
async def test_content_is_in_the_conventions_shape_and_holds_no_key(spans):
    await whole_run(spans, content=True)
    chat = spans.named("chat mock")[2].attributes
    asked, called, *answers = json.loads(chat["gen_ai.input.messages"])
    assert "A private goal [redacted]" in asked["parts"][0]["content"]
    assert (called["role"], called["parts"][0]["name"]) == ("assistant", "look_up")
    id_, response = called["parts"][0]["id"], "private meaning [redacted]"
    assert answers[0]["parts"] == [{"type": "tool_call_response", "id": id_, "response": response}]
    assert json.loads(chat["gen_ai.output.messages"]) == [
        {
            "role": "assistant",
            "parts": [{"type": "text", "content": "A private draft"}],
            "finish_reason": "stop",
        }
    ]
    assert spans.named("execute_tool look_up")[0].attributes["gen_ai.tool.call.result"] == response
    assert not [span.name for span in spans if KEY in span.to_json()]


async def test_long_or_broken_text_is_cut_and_can_be_exported(spans):
    with tracing(spans.provider, content=True):
        await run_tasks(runner_of(ScriptedExecutor("\ud800" + "x" * 500_000)))
    text = spans.named("invoke_agent worker")[0].attributes["gen_ai.output.messages"]
    assert len(text.encode()) < MAX_TEXT_CHARS + 500


async def test_each_kind_of_failure_marks_its_span(spans):
    worker = ScriptedExecutor(KeyError("a"), "", "bad")
    runner = verified.runner_of(worker, checks=[verified.says_good])
    with tracing(spans.provider):
        await run_tasks(runner)
        await run_tasks(runner_of(hang, call_timeout=0.01, max_rounds=1))
    assert spans.tree() == [
        "invoke_workflow team (max_rounds)",
        "  task (rejected)",
        "    invoke_agent worker (KeyError)",
        "    invoke_agent worker (unusable_reply)",
        "    invoke_agent worker",
        "    check",
        "invoke_workflow team (max_rounds)",
        "  task (rejected)",
        "    invoke_agent worker (timeout)",
    ]
    assert spans.named("check")[0].attributes["teamrunner.passed"] is False


async def test_the_engines_own_calls_have_spans(spans):
    async def approve(tasks):
        return Verdict(True)

    lead = ScriptedExecutor(plan("a"))
    runner = verified.runner_of(
        ScriptedExecutor("good"), lead=lead, final_checks=[verified.says_good]
    )
    with tracing(spans.provider):
        await runner.run_until_done("Goal", approve_plan=approve)
    assert spans.tree()[1:] == [
        *("  invoke_agent lead", "  approve", "  task", "    invoke_agent worker"),
        "  final checks",
    ]
    for name in ("approve", "final checks"):
        assert spans.named(name)[0].attributes["teamrunner.passed"] is True


@pytest.mark.parametrize("how", ["cancel", "leave"])
async def test_every_span_ends_when_a_run_is_cancelled_inside_a_tool(spans, how):
    async def wait() -> str:
        inside.set()
        await anyio.sleep_forever()

    inside, runner = (
        anyio.Event(),
        runner_for(Agent(ScriptedModel(tool_call("wait")), tools=[wait])),
    )
    with tracing(spans.provider), anyio.CancelScope() as scope:
        async with runner.stream("Goal", tasks=["a"]):
            await inside.wait()
            if how == "cancel":
                scope.cancel()
                await anyio.sleep_forever()
    assert spans.tree() == [
        "invoke_workflow team (cancelled)",
        "  task",
        "    invoke_agent worker-1 (cancelled)",
        "      chat scripted",
        "      execute_tool wait (cancelled)",
    ]


async def test_a_run_that_raises_ends_its_span_as_an_error(spans):
    with tracing(spans.provider), pytest.raises(PlanError):
        await runner_of(lead=ScriptedExecutor("No.")).run_until_done("Goal")
    failed = "  invoke_agent lead (unusable_reply)"
    assert spans.tree() == ["invoke_workflow team (error)", failed, failed, failed]


async def test_runs_at_once_and_runs_inside_runs_keep_their_own_parents(spans):
    async def delegate(prompt):
        with spans.tracer.start_as_current_span(f"own {current_call().context}"):
            return (await run_tasks(runner_of()))[0].output

    async def request(name):
        with spans.tracer.start_as_current_span(name):
            await run_tasks(runner, "a", "b", context=name)

    runner = runner_of(delegate, concurrency=2)
    with tracing(spans.provider):
        async with anyio.create_task_group() as group:
            for name in "AB":
                group.start_soon(request, name)
    for name in "AB":
        task = ["  task", "    invoke_agent worker", f"      own {name}"]
        task += [" " * 8 + line for line in ("invoke_workflow team", *task[:2])]
        root = spans.named(name)[0].context.span_id
        assert spans.tree(root) == ["invoke_workflow team", *task, *task]


async def test_a_stored_result_is_one_span(spans, tmp_path):
    runner = verified.runner_of(echo, store=SQLiteStore(tmp_path / "runs.db"))
    await run_tasks(runner, run_id="job")
    with tracing(spans.provider):
        await run_tasks(runner, run_id="job")
    assert spans.tree() == ["invoke_workflow team"]


async def test_only_the_innermost_block_traces_and_none_after_it(spans):
    with tracing((outer := Spans()).provider), tracing(spans.provider):
        await run_tasks(runner_of())
    await run_tasks(runner_of())
    assert (outer.started, spans.started) == (0, 3)


async def test_a_replay_is_traced_like_a_run(spans, tmp_path):
    runner = runner_for(Agent(ScriptedModel("Done")))
    with record(tmp_path / "run.json"):
        await run_tasks(runner)
    with replay(tmp_path / "run.json"), tracing(spans.provider):
        await run_tasks(runner)
    assert spans.tree()[-1] == "      chat scripted"


async def test_a_key_that_is_set_inside_the_block_is_in_no_span(spans, monkeypatch):
    with tracing(spans.provider, content=True):
        monkeypatch.setenv("SEARCH_TOKEN", "a-token-from-a-dotenv-file")
        await run_tasks(runner_of(), "Use a-token-from-a-dotenv-file")
    exported = "".join(span.to_json() for span in spans)
    assert "Use [redacted]" in exported
    assert "dotenv" not in exported


async def test_with_no_provider_set_up_a_run_goes_as_ever():
    with tracing(content=True):
        result, _ = await run_tasks(runner_for(Agent(ScriptedModel("Done"))))
    assert result.output == "Done"


@pytest.mark.parametrize("options", [{"tracer_provider": True}, {"content": "no"}])
def test_a_wrong_option_is_refused(options):
    with pytest.raises(TeamConfigError, match="must be"):
        tracing(**options)


@pytest.mark.slow
def test_the_missing_extra_is_named():
    code = "import sys; sys.modules['opentelemetry'] = None; import teamrunner.integrations.otel"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ' "opentelemetry-api>=' in ran.stderr


@pytest.mark.parametrize(
    ("url", "name"),
    [("https://api.x.ai/v1", "x_ai"), ("https://api.groq.com/v1", "groq"), (None, "openai")],
)
@on_asyncio
async def test_a_provider_behind_openais_format_has_its_listed_name(spans, url, name):
    transport = httpx.MockTransport(lambda request: httpx.Response(401))
    client = llm_client("openai/any", api_key=KEY, base_url=url, transport=transport)
    with tracing(spans.provider):
        await run_tasks(runner_for(Agent(client)))
    assert spans.named("chat any")[0].attributes["gen_ai.provider.name"] == name
    assert name in {each.value for each in gen_ai.GenAiProviderNameValues}


@pytest.mark.parametrize("content", [False, True])
async def test_a_wait_is_an_event_and_no_error(spans, tmp_path, content):
    store = SQLiteStore(tmp_path / "runs.db")
    runner = verified.runner_of(lambda prompt: current_call().ask("Which?"), store=store)
    with tracing(spans.provider, content=content):
        (question,) = (await verified.run(runner, "a", run_id="job"))[0].questions
        await store.answer("job", question.id, "blue")
        await runner.resume("job")
    assert not [line for line in spans.tree() if "(" in line]
    waited, _ = spans.named("invoke_agent worker")
    assert waited.attributes["teamrunner.waiting"] is True
    events = {event.name: event.attributes for span in spans for event in span.events}
    assert events["teamrunner.call_waiting"]["teamrunner.question.ids"] == (question.id,)
    assert events["teamrunner.question_answered"].get("teamrunner.text") == (
        "blue" if content else None
    )
