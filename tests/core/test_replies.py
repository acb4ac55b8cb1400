"""What holds for every reader of a model's reply."""

import json
from contextlib import suppress
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, RootModel, field_validator

from teamrunner import PlanError
from teamrunner.core.outputs import read_output
from teamrunner.core.plans import PlanRules, read_plan
from teamrunner.core.replies import UnusableReply, find_json
from teamrunner.core.verdicts import read_verdict


class Sum(BaseModel):
    total: Decimal

    @field_validator("total")
    @classmethod
    def known(cls, total):
        if total == 13:
            raise KeyError("unlucky")
        return total


READERS = [
    lambda reply: read_plan(reply, PlanRules((), ["w"], 50)),
    lambda reply: read_verdict(reply, "the work"),
    lambda reply: read_output(reply, Sum),
]
KEYS = ["tasks", "description", "id", "depends_on", "assignee", "approved", "feedback", "total"]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)
scraps = st.sampled_from(
    [*"{}[]\"'“”:,\\/*\n (\0\ud800", "<think>", "</think>", "APPROVED", "true", "\\u12", "9" * 5000]
    + [f'{{"{key}": ' for key in KEYS]
)


@settings(max_examples=300)
@given(st.lists(scraps | values.map(json.dumps), max_size=12).map("".join))
@pytest.mark.slow
def test_no_reply_crashes_a_reader(reply):
    for read in READERS:
        with suppress(PlanError, UnusableReply):
            assert read(reply)


@pytest.mark.slow
@given(values, st.sampled_from([None, 1]), st.booleans())
def test_valid_json_in_prose_is_read_as_it_is(value, indent, ascii_only):
    text = json.dumps({"value": value}, indent=indent, ensure_ascii=ascii_only)
    assert [item.value for item in find_json(f"Here:\n{text}\nDone.")] == [{"value": value}]


@pytest.mark.parametrize("read", READERS, ids=["plan", "verdict", "output"])
@pytest.mark.parametrize(
    "unit", ["[", '{"a":', '"', " '", "“", " ", "(", "{} ", "<think>", "<think></think>", " /*"]
)
def test_a_flood_of_one_thing_is_refused(read, unit):
    for reply in (unit * 20_000, f'{{"approved": [{unit * 20_000}], "tasks": 1}}'):
        with pytest.raises((PlanError, UnusableReply)):
            read(reply)


@pytest.mark.parametrize("read", READERS, ids=["plan", "verdict", "output"])
def test_a_refusal_names_the_limit(read):
    with pytest.raises((PlanError, UnusableReply), match=r"limit is 1,0[05]0,000"):
        read("x" * 1_050_001)
    with pytest.raises((PlanError, UnusableReply), match="64 levels"):
        read('{"approved": ' + "[" * 64 + "]" * 64 + "}")


@pytest.mark.parametrize(
    ("reply", "model", "value"),
    [
        ('Of ["a"]:\n```json\n{"total": 3}\n```', Sum, {"total": 3}),
        ("{'total': 3,}", Sum, {"total": 3}),
        ("```json\n[1, 2]\n```", RootModel[list[int]], [1, 2]),
        ('"an empty [] list"', RootModel[str], "an empty [] list"),
        ("<think>6 times 7</think>42", RootModel[int], 42),
    ],
)
def test_a_typed_output_is_found_and_kept_as_plain_json(reply, model, value):
    text, parsed = read_output(reply, model)
    assert (json.loads(text), parsed.model_dump()) == (value, value)


def test_a_typed_output_keeps_every_digit():
    assert "0.12345678901234567891" in read_output('{"total": 0.12345678901234567891}', Sum)[0]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("{}", "total: Field required"),
        ('{"total": 1} or {"total": 2}', "more than one"),
        ('{"total": 12', "cut off"),
        ('{"total": 13}', "unlucky"),
    ],
)
def test_a_wrong_typed_output_is_refused_with_its_reason(reply, reason):
    with pytest.raises(UnusableReply, match=reason):
        read_output(reply, Sum)


class Finding(BaseModel):
    file_name: str = Field("", alias="fileName")


class Report(BaseModel):
    title: str = ""
    findings: list[Finding] = []


@pytest.mark.parametrize("wrapper", ["result", "Report", "properties"])
def test_a_wrapped_answer_is_unwrapped(wrapper):
    answer = '{"title": "a", "findings": [{"fileName": "b"}]}'
    text, report = read_output(f'{{"{wrapper}": {answer}}}', Report)
    assert (text, report.findings[0].file_name) == (answer, "b")


@pytest.mark.parametrize(
    "reply",
    [
        "{}",
        '{"result": {}}',
        '{"result": "a"}',
        '{"data": {"result": {"title": "a"}}}',
        '{"title": "a", "data": {"result": {"findings": [{}]}}}',
        '{"title": "a", "problems": [{"fileName": "b"}]}',
        '{"Title": "a", "findings": []}',
        '{"title": "a", "result": {"findings": [{}]}}',
        '{"findings": [{"file_name": "b"}]}',
        json.dumps(Report.model_json_schema()),
    ],
)
def test_defaults_never_stand_in_for_an_answer_that_was_misplaced(reply):
    with pytest.raises(UnusableReply):
        read_output(reply, Report)


@pytest.mark.parametrize("reply", ['{"title": "a"}', '{"title": "a", "note": {"by": "me"}}'])
def test_an_answer_may_leave_out_fields_and_add_its_own(reply):
    assert read_output(reply, Report) == (reply, Report(title="a"))
