"""No error or check puts a password into the journal, a log or a prompt."""

import pytest

from teamrunner import Agent, AgentTeam, CommandCheck, FatalError, InPlace, TeamRunner, Verdict
from teamrunner.testing import ScriptedModel
from tests.support.teams import Script, echo
from tests.support.verified import run, runner_of

pytestmark = pytest.mark.anyio

SECRET = "hunter2hunter2hunter2"


def told(result, events):
    return result.model_dump_json() + "".join(event.to_json() for event in events)


@pytest.mark.parametrize(
    "text",
    [
        f"postgresql://app:{SECRET}@db/x",
        f"redis://:{SECRET}@db:6379/0",
        f"amqp://app:p@ss/{SECRET}@db",
        f"https://{SECRET}@db/repo.git",
        f"https://db/v1?model=x&api_key={SECRET}&n=1",
        f"https://db/blob?X-Amz-Signature={SECRET}",
        f"host=db password={SECRET} user=app",
        f"host=db password='a {SECRET}' user=app",
        f"Server=db;Pwd={{a;{SECRET}}};Uid=app",
        "x" * 1_300 + f" mysql://app:{SECRET}@db " + "x" * 5_000,
    ],
    ids=lambda text: text[:30],
)
async def test_an_executors_error_keeps_no_credential(text):
    result, events = await run(runner_of(Script(OSError(text))), "a")
    assert "hunter" not in told(result, events)
    assert "db" in result.rejected_tasks[0].error or len(text) > 2_000


@pytest.mark.parametrize(
    "text", ["https://db:8443/a/me@example.com?page=2", "ssh://git@db/x", "the password is wrong"]
)
async def test_an_error_with_no_credential_stays_as_it_is(text):
    result, _ = await run(runner_of(Script(OSError(text))), "a")
    assert result.rejected_tasks[0].error == f"OSError: {text}"


@pytest.mark.parametrize("place", ["worker", "reviewer", "lead", "check"])
@pytest.mark.parametrize("kind", [OSError, FatalError])
async def test_nor_does_any_other_error_of_a_run(place, kind):
    async def fail(*_):
        raise kind(f"postgresql://app:{SECRET}@db/x")

    options = {"checks": [fail]} if place == "check" else {place: fail}
    runner = runner_of(options.pop("worker", echo), synthesize=place == "lead", **options)
    stored = told(*await run(runner, "a"))
    assert "app:[redacted]@db/x" in stored
    assert SECRET not in stored


async def test_a_value_from_a_secret_file_is_masked_in_errors_and_in_what_checks_print(tmp_path):
    (tmp_path / ".env").write_text(f"DB_PASSWORD={SECRET}\n")
    model, checks = ScriptedModel("Done."), [CommandCheck("cat .env; false")]
    runner = TeamRunner.with_agent(AgentTeam("team"), Agent(model), tmp_path, checks=checks)
    runner.add_worker("worker")
    runner.team.add_member("own", "worker")
    runner.bind_session("own", Script(OSError(f"{SECRET} was refused")))
    tasks = [{"description": "a", "assignee": name} for name in ("worker-1", "own")]
    stored = told(*await run(runner, *tasks))
    assert "DB_PASSWORD=[redacted]" in stored
    assert "[redacted] was refused" in stored
    assert SECRET not in stored + repr(model.requests)


async def test_an_error_in_on_event_is_logged_without_the_runs_secrets(tmp_path, caplog):
    def on_event(event):
        raise OSError(f"{SECRET} was refused")

    (tmp_path / ".env").write_text(f"DB_PASSWORD={SECRET}\n")
    agent = Agent(ScriptedModel("Done."))
    runner = TeamRunner.with_agent(AgentTeam("team"), agent, tmp_path, isolation=InPlace())
    runner.add_worker("worker")
    await runner.run_until_done("goal", tasks=["A"], on_event=on_event)
    assert "on_event_failed" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize("raises", [True, False])
async def test_what_a_check_says_is_masked_before_it_is_cut(tmp_path, raises):
    async def check(task, workspace):
        if raises:
            raise OSError(SECRET * 500)
        return Verdict(False, f"{SECRET} " * 100_000)

    (tmp_path / ".env").write_text(f"DB_PASSWORD={SECRET}\n")
    agent, options = Agent(ScriptedModel("Done.")), {"isolation": InPlace(), "checks": [check]}
    runner = TeamRunner.with_agent(AgentTeam("team"), agent, tmp_path, **options)
    runner.add_worker("worker")
    stored = told(*await run(runner, "a"))
    assert ("failed with OSError: [redacted]" if raises else "[redacted] [redacted]") in stored
    assert "hunter" not in stored
