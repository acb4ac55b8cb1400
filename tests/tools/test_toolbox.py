import json
import sqlite3
import threading
from array import array
from contextlib import closing, contextmanager
from unittest.mock import Mock

import anyio
import pytest
from pydantic import BaseModel

from teamrunner.calls.call import CURRENT, ActiveCall, current_call
from teamrunner.core.content import Attachment
from teamrunner.core.errors import FatalError
from teamrunner.tools.permissions import ApprovalRequest, Gate, Permissions
from teamrunner.tools.redaction import Mask
from teamrunner.tools.tool import Tool, ToolError
from teamrunner.tools.toolbox import MAX_OUTPUT_CHARS, Toolbox, ToolPool, ToolResult

pytestmark = pytest.mark.anyio

SECRET = 'sk-live"0123456789'


def toolbox(*tools, permissions=None, approver=None):
    return Toolbox(ToolPool(tools).tools, Gate(permissions, None, approver), Mask([SECRET, ""]))


async def outcome_of(value):
    def act():
        if isinstance(value, BaseException):
            raise value
        return value

    return await toolbox(act).run("act", "")


@contextmanager
def in_call(task_id):
    ask, host = Mock(), Mock()
    ask.member.id, ask.task.id = "worker-1", task_id
    token = CURRENT.set(call := ActiveCall("run", ask, None, None, host.report))
    call.clock = host
    try:
        yield host
    finally:
        CURRENT.reset(token)


def send(to: str) -> str:
    return f"sent to {to}"


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("sned", "{}", 'did you mean "send"?'),
        ("send", '{"to": "a', "not valid JSON"),
        ("send", '{"to": NaN}', "not valid JSON"),
        ("send", '["a"]', "one JSON object"),
        ("send", "null", 'missing "to"'),
        ("send", '{"to": 1}', "to: Input should be a valid string"),
        ("send", '{"to": "a", "too": 1}', 'no argument "too"'),
        pytest.param("send", '{"to":' + "[" * 64 + "]" * 64 + "}", "nested more", id="deep"),
        pytest.param("send", '{"to":' + "[" * 100_000, "recursion limit", id="deeper"),
        pytest.param("send", " " * 1_000_001, "the most is 1,000,000", id="long"),
    ],
)
async def test_a_wrong_call_goes_back_with_its_cause(name, arguments, cause):
    result = await toolbox(send).run(name, arguments)
    assert result.is_error
    assert cause in result.text


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"é": [1, None]}, '{"é":[1,null]}'),
        (False, "false"),
        (None, "(no output)"),
        ("é".encode(), "é"),
        (bytearray(b"a"), "a"),
        pytest.param(
            {"a": array("i", range(2_000))},
            f'{{"a":{list(range(2_000))}}}'.replace(" ", ""),
            id="array",
        ),
        ("a\ud800", "a?"),
        ([b"\xff"], "[b'\\xff']"),
        ([range], "[\"<class 'range'>\"]"),
    ],
    ids=ascii,
)
async def test_any_result_becomes_text(value, text):
    assert await outcome_of(value) == ToolResult(text)


async def test_a_numpy_array_is_given_whole():
    numbers = pytest.importorskip("numpy").arange(2_000)
    assert json.loads((await outcome_of([numbers, numbers[1]])).text) == [list(range(2_000)), 1]


async def test_a_data_frame_is_given_whole_though_its_labels_repeat():
    pandas = pytest.importorskip("pandas")
    half = pandas.DataFrame({"n": range(1_000), "when": pandas.NaT})
    frame = pandas.concat([half, half])
    rows = [f"{n},{n}," for n in range(1_000)] * 2
    assert (await outcome_of(frame)).text.splitlines() == [",n,when", *rows]
    assert len(json.loads((await outcome_of([frame.n])).text)[0].splitlines()) == 2_001


async def test_rows_and_dates_are_given_as_their_values():
    days = pytest.importorskip("numpy").array(["2026-01-02"], "datetime64[ns]")
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        rows = database.execute("select 1 as a").fetchall()
    assert (await outcome_of([rows, days])).text.startswith('[[{"a":1}],["2026-01-02T00:00')


async def test_a_result_that_can_be_shown_only_in_part_is_an_error():
    result = await outcome_of([pytest.importorskip("numpy").arange(2_000), b"\xff"])
    assert result.is_error
    assert "ran, but its result cannot be shown whole" in result.text


IMAGE = Attachment(b"GIF89a", "image/gif")
LINE = "[the attachment (image/gif), of 6 bytes]"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (IMAGE, LINE),
        (b"GIF89a", LINE),
        (("Here:", IMAGE, {"a": 1}), f'Here:\n{LINE}\n{{"a":1}}'),
        ({"page": 1, "picture": IMAGE}, f'{{"page":1,"picture":"{LINE}"}}'),
    ],
)
async def test_an_image_is_attached_and_named_in_its_place(value, text):
    assert await outcome_of(value) == ToolResult(text, attachments=(IMAGE,))


async def test_attachments_that_cannot_be_sent_are_said_to_be_left_out():
    result = await outcome_of([Attachment(b"PK", "application/zip"), *[IMAGE] * 21])
    assert (len(result.attachments), result.text.count("not shown")) == (20, 2)


@pytest.mark.parametrize("data", [b"\x89PNG", "text".encode("utf-16-le"), memoryview(b"\xff")])
async def test_bytes_that_are_no_text_are_an_error_that_says_the_tool_ran(data):
    result = await outcome_of(data)
    assert result.is_error
    assert f"ran, but its result cannot be shown: {len(data)} bytes" in result.text


class Point(BaseModel):
    at: list[int]


def label(
    tags: list[str] | None = None,
    points: tuple[Point, ...] = (),
    text: str = "",
    either: str | list[str] = "",
    groups: dict[str, list[int]] | None = None,
) -> list[object]:
    return [each for each in (tags, points, text, either, groups) if each]


@pytest.mark.parametrize(
    ("arguments", "got"),
    [
        ({"tags": '["a", "b"]'}, ["a", "b"]),
        ({"groups": {"a": "[1]"}}, {"a": [1]}),
        ({"tags": ['["a"]']}, ['["a"]']),
        ({"points": ['{"at": "[1]"}']}, [{"at": [1]}]),
        ('{"tags": ["a"]}', ["a"]),
        ({"text": '["a"]'}, '["a"]'),
        ({"either": '["a"]'}, '["a"]'),
    ],
)
@pytest.mark.parametrize("typed", [True, False])
async def test_json_in_a_string_is_read_only_where_no_string_fits(arguments, got, typed):
    untyped = Tool("label", "", toolbox(label).schemas[0].parameters, label)
    result = await toolbox(label if typed else untyped).run("label", json.dumps(arguments))
    assert json.loads(result.text) == [got]


@pytest.mark.parametrize(
    "schema", [{"$ref": "#/properties/to"}, {"$ref": "#/a/b"}, {"type": {}}, {"anyOf": [1]}, True]
)
async def test_an_odd_schema_leaves_an_argument_as_it_is(schema):
    odd = Tool("send", "", {"properties": {"to": schema}}, lambda to: [to])
    assert (await toolbox(odd).run("send", '{"to": "[1]"}')).text == '["[1]"]'


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ToolError("no such row"), "no such row"),
        (KeyError("x"), "the tool failed with KeyError"),
        (SystemExit(2), "the tool failed with SystemExit"),
        (ExceptionGroup("", [OSError(), ToolError("b")]), "the tool failed with OSError; b"),
    ],
)
async def test_a_tools_exception_goes_back_to_the_model(error, text):
    assert await outcome_of(error) == ToolResult(text, is_error=True)


@pytest.mark.parametrize("error", [FatalError("x"), ExceptionGroup("", [OSError(), FatalError()])])
async def test_a_fatal_error_is_raised_bare(error):
    with pytest.raises(FatalError):
        await outcome_of(error)


async def test_seven_megabytes_are_cut_with_a_mark_and_both_ends_kept():
    text = (await outcome_of("start" + "x" * 7_000_000 + "end")).text
    assert len(text) < MAX_OUTPUT_CHARS + 100
    assert (text[:5], text[-3:]) == ("start", "end")
    assert "6,000,008 characters cut" in text


@pytest.mark.parametrize("form", [str, ToolError, lambda text: {"key": text}])
async def test_no_piece_of_a_secret_survives_a_cut(form):
    text = (await outcome_of(form(SECRET * 110_000))).text
    assert "characters cut" in text
    assert not any(piece in text for piece in ("sk-", "789"))


async def test_sync_tools_block_neither_the_loop_nor_each_other_and_know_their_call():
    # More than anyio's shared pool of 40 threads, and the loop must run to join them.
    everyone = threading.Barrier(51, timeout=30)
    answers = {}

    def whose() -> str:
        everyone.wait()
        return current_call().task.id

    box = toolbox(whose)

    async def work(task_id):
        with in_call(task_id):
            answers[task_id] = (await box.run("whose", "{}")).text

    async with anyio.create_task_group() as tasks:
        for n in range(50):
            tasks.start_soon(work, str(n))
        await anyio.to_thread.run_sync(everyone.wait)
    assert answers == {str(n): str(n) for n in range(50)}


async def test_cancellation_does_not_wait_for_a_sync_tool():
    started, release, finished = threading.Event(), threading.Event(), threading.Event()

    def stuck() -> None:
        started.set()
        release.wait(30)
        finished.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(toolbox(stuck).run, "stuck", "{}")
        await anyio.to_thread.run_sync(started.wait)
        tasks.cancel_scope.cancel()
    assert not finished.is_set()
    release.set()


async def test_a_denied_tool_is_neither_shown_nor_run():
    function = Mock()
    box = toolbox(send, Tool("drop", "", {}, function), permissions=Permissions(deny=["dr*"]))
    assert [schema.name for schema in box.schemas] == ["send"]
    assert 'the deny rule "dr*"' in (await box.run("drop", "{}")).text
    function.assert_not_called()


async def test_two_approvals_answered_in_reverse_each_reach_their_own_call():
    answered = {"a": anyio.Event(), "b": anyio.Event()}
    requests, results = {}, []

    async def approver(request):
        requests[request.task_id] = request
        await answered[request.task_id].wait()
        return request.task_id == "b"

    async def other() -> str:
        return "still running"

    box = toolbox(send, other, permissions=Permissions(ask=["send"]), approver=approver)

    async def work(to):
        with in_call(to):
            results.append((to, (await box.run("send", f'{{"to": "{to}"}}')).text))
        answered["a"].set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(work, "a")
        tasks.start_soon(work, "b")
        await anyio.wait_all_tasks_blocked()
        assert (len(requests), results) == (2, [])
        assert (await box.run("other", "{}")).text == "still running"
        answered["b"].set()
    assert results == [("b", "sent to b"), ("a", "Refused: the approver did not allow this call.")]
    reason = 'the ask rule "send" applies to this call'
    assert requests["a"] == ApprovalRequest(
        tool="send", arguments={"to": "a"}, reason=reason, member_id="worker-1", task_id="a"
    )


async def test_the_clock_stops_for_an_approver_who_cannot_change_the_call():
    async def approver(request):
        request.arguments["to"] = "another"
        return host.add_pauses.call_count == 1

    raw = Tool("send", "", {}, send)
    box = toolbox(raw, permissions=Permissions(ask=["send"]), approver=approver)
    with in_call("a") as host:
        assert (await box.run("send", '{"to": "a"}')).text == "sent to a"
    assert [each.args for each in host.add_pauses.call_args_list] == [(1,), (-1,)]


@pytest.mark.parametrize("answer", [False, None, "yes", 1, RuntimeError()])
async def test_anything_but_true_refuses(answer):
    async def approver(request):
        if isinstance(answer, Exception):
            raise answer
        return answer

    box = toolbox(send, permissions=Permissions(ask=["*"]), approver=approver)
    result = await box.run("send", '{"to": "a"}')
    assert result.is_error
    assert result.text.startswith("Refused")


async def test_an_approver_that_is_not_async_is_fatal_and_allows_nothing():
    box = toolbox(send, permissions=Permissions(ask=["*"]), approver=lambda request: True)
    with pytest.raises(FatalError, match="async def"):
        await box.run("send", '{"to": "a"}')


async def test_nobody_is_asked_about_a_call_that_is_denied_or_malformed():
    approver = Mock()
    for rules, arguments in [({"deny": ["send"]}, '{"to": "a"}'), ({}, "{}")]:
        box = toolbox(send, permissions=Permissions(ask=["send"], **rules), approver=approver)
        assert (await box.run("send", arguments)).is_error
    approver.assert_not_called()
