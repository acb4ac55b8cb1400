"""The file of a recording."""

import json

import pytest

from teamrunner import (
    Agent,
    TeamConfigError,
)
from teamrunner.testing import RecordingError, ScriptedModel, record, recording, replay, tool_call
from tests.support.agent_runs import agent_for, run_tasks, runner_for
from tests.support.model_calls import KEY
from tests.support.model_server import ModelServer, Reply
from tests.support.teams import echo, hang, runner_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_no_key_is_written_and_the_replay_needs_none(tape, monkeypatch):
    other = 'a "token" of another service'
    monkeypatch.setenv("SEARCH_TOKEN", other)

    async def leak(text: str) -> str:
        raise ValueError(f"{KEY} {other}")

    answers = [Reply(f"I saw {KEY}", tool_calls=[("leak", {"text": other})]), f"So {KEY} {other}"]
    with ModelServer(answers) as server, record(tape):
        await run_tasks(runner_for(agent_for(server, tools=[leak])), f"Use {KEY}")
    text = tape.read_text()
    assert KEY not in text
    assert "another service" not in text
    assert str(server.port) not in text

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with replay(tape):
        result, _ = await run_tasks(runner_for(Agent("openai/mock", tools=[leak])), f"Use {KEY}")
    assert result.output == "So [redacted] [redacted]"


async def test_a_key_that_is_set_inside_the_block_is_not_written(tape, monkeypatch):
    for block in (record, replay):
        monkeypatch.delenv("SEARCH_TOKEN", raising=False)
        with block(tape):
            monkeypatch.setenv("SEARCH_TOKEN", "a-token-from-a-dotenv-file")
            await run_tasks(runner_of(), "Use a-token-from-a-dotenv-file")
    assert "dotenv" not in tape.read_text()


async def test_a_conversation_is_stored_once_however_many_steps_it_has(tape):
    model = ScriptedModel(*(tool_call("echo", prompt=str(n)) for n in range(10)), "Done")
    with record(tape):
        await run_tasks(runner_for(Agent(model, tools=[echo])))
    assert tape.read_text().count("<task>") == 1


def with_step(**step):
    step = {"kind": "model", "at": 0, "asked": [], **step}
    return json.dumps({"teamrunner_recording": 2, "steps": [step]})


def with_file(**content):
    return with_step(reply={"text": "", "attachments": [{"media_type": "image/png", **content}]})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "damaged .*not valid JSON"),
        (with_step()[:-9], "damaged .*not valid JSON"),
        ("[" * 100_000, "damaged .*recursion"),
        ("\udcff\udcfe", "damaged"),
        ("[]", "not a recording"),
        ('{"teamrunner_recording": "1"}', "not a recording"),
        ('{"teamrunner_recording": 3, "steps": 3}', "format 3.* up to 2; upgrade"),
        (with_step(kind="dance"), r"damaged \(steps.0.kind"),
        (with_step(failure={"kind": "os.system", "message": ""}), "damaged"),
        (with_step(restarts=10**9), "damaged"),
        (with_step(kept=1), "damaged .*prompt that is not there"),
        (with_file(base64="?"), "damaged .*attachment"),
        (with_file(text="No image"), "damaged .*data of another type"),
        ('{"teamrunner_recording": 1, "runs": [{"run_id": "r", "jobs": [{}]}]}', "jobs.0.purpose"),
        ('{"teamrunner_recording": 1, "runs": 3}', r"damaged \(runs"),
    ],
    ids=range(15),
)
def test_a_file_that_cannot_be_used_is_refused_by_name(tape, text, words):
    tape.write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(RecordingError, match=words) as caught, replay(tape):
        pass
    assert str(tape) in str(caught.value)


def test_a_missing_file_says_how_to_make_one(tape):
    for path in (tape, tape.parent):
        with pytest.raises(RecordingError, match=r"make one with record\(\)"), replay(path):
            pass


async def test_a_file_that_an_editor_or_git_has_touched_is_read(tape):
    with record(tape):
        await run_tasks(runner_of())
    tape.write_bytes(b"\xef\xbb\xbf" + tape.read_bytes().replace(b"\n", b"\r\n"))
    with replay(tape):
        assert (await run_tasks(runner_of(hang)))[0].success


@pytest.mark.parametrize(("limit", "words"), [("MAX_BYTES", "0 bytes"), ("MAX_PARTS", "0 parts")])
async def test_a_limit_holds_both_ways_and_the_old_file_is_kept(tape, monkeypatch, limit, words):
    with record(tape):
        await run_tasks(runner_of())
    before = tape.read_bytes()
    monkeypatch.setattr(recording, limit, 0)
    with pytest.raises(RecordingError, match=words), replay(tape):
        pass
    with pytest.raises(RecordingError, match=words), record(tape):
        await run_tasks(runner_of(), "Another")
    assert (tape.read_bytes(), list(tape.parent.iterdir())) == (before, [tape])


async def test_paid_calls_are_saved_when_the_test_fails(tmp_path):
    async def failing():
        await run_tasks(runner_of())
        raise KeyError

    with pytest.raises(KeyError), record(tape := tmp_path / "new" / "run.json"):
        await failing()
    with replay(tape):
        assert (await run_tasks(runner_of(hang)))[0].success


async def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with record("~/run.json"):
        await run_tasks(runner_of())
    assert (tmp_path / "run.json").stat().st_size
    with replay("~/run.json"):
        assert (await run_tasks(runner_of(hang)))[0].success


def test_a_block_with_no_calls_leaves_the_old_recording(tape):
    tape.write_text(with_step())
    with pytest.raises(RecordingError, match="nothing was called"), record(tape):
        pass
    assert tape.read_text() == with_step()


def test_a_path_that_will_not_do_is_refused_before_the_block(tape):
    tape.write_text("My notes")
    for path, words in [(tape, "not a recording"), (tape.parent, "not a"), (tape / "x", "write")]:
        with pytest.raises(RecordingError, match=words), record(path):
            pytest.fail("the block ran")
    assert tape.read_text() == "My notes"


@pytest.mark.parametrize(
    "options", [{"path": None}, {"live_members": "worker"}, {"recorded_tools": [echo]}]
)
def test_a_wrong_option_is_refused(tape, options):
    with pytest.raises(TeamConfigError), record(**{"path": tape, **options}):
        pytest.fail("the block ran")


async def test_a_misspelt_name_is_pointed_out(tape):
    with (
        pytest.raises(TeamConfigError, match='mean "worker"'),
        record(tape, live_members=["wrker"]),
    ):
        await run_tasks(runner_of())
    assert tape.exists()
