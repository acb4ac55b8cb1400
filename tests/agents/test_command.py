import json
import sys

import pytest

from teamrunner import AgentTeam, TeamConfig, TeamRole, TeamRunner, current_call
from teamrunner.agents import command
from teamrunner.agents.command import CommandExecutor
from teamrunner.core.errors import FatalError, TeamConfigError, TeamRunnerError
from teamrunner.testing import fake_call
from tests.support.repositories import put

pytestmark = pytest.mark.anyio


def python(code, **options):
    return CommandExecutor([sys.executable, "-c", f"import os, sys; {code}"], **options)


async def run_with(executor):
    team = AgentTeam("one", TeamConfig(max_rounds=1))
    team.add_member("worker", TeamRole.WORKER)
    runner = TeamRunner(team)
    runner.bind_session("worker", executor)
    return await runner.run_until_done("Goal", tasks=["Task"])


def parse(stdout):
    reply = json.loads(stdout)
    current_call().report_usage(output_tokens=reply["tokens"], cost_usd=0.5)
    return reply["text"]


async def async_parse(stdout):
    return parse(stdout)


async def test_the_prompt_goes_to_stdin_and_stdout_is_the_answer():
    prompt = "é $HOME\n" * 100_000 + "end"
    assert await CommandExecutor(["cat"]).execute(prompt + "\n") == prompt


async def test_it_runs_in_the_calls_workspace_or_else_the_current_folder(tmp_path, monkeypatch):
    put(tmp_path, {"agent": "#!/bin/sh\npwd", "workspace/file": ""})
    (tmp_path / "agent").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    executor = CommandExecutor(["./agent"])
    assert await executor.execute("") == str(tmp_path)
    with fake_call(workspace=tmp_path / "workspace"):
        assert await executor.execute("") == str(tmp_path / "workspace")
    (tmp_path / "agent").unlink()
    with pytest.raises(FatalError, match="cannot start"):
        await executor.execute("")


@pytest.mark.parametrize("parser", [parse, async_parse])
@pytest.mark.parametrize("status", [0, 1])
async def test_parse_reports_usage_even_for_a_command_that_failed(parser, status):
    code = f"""print('{{"text": "done", "tokens": 7}}'); exit({status})"""
    result = await run_with(python(code, parse=parser))
    assert (result.success, result.output) == ((False, "") if status else (True, "done"))
    assert (result.usage.output_tokens, result.usage.cost_usd, result.usage.calls) == (7, 0.5, 1)


async def test_a_failure_is_a_failed_attempt_with_the_end_of_stderr():
    result = await run_with(python("sys.exit('noise\\n' * 50_000 + 'the cause')", parse=parse))
    assert "status 1" in result.rejected_tasks[0].error
    assert result.rejected_tasks[0].error.endswith("the cause")


async def test_the_reason_that_parse_finds_is_not_hidden_by_a_log_on_stderr():
    def failing(stdout):
        raise RuntimeError(stdout.strip())

    with pytest.raises(TeamRunnerError, match=r"status 1 \(out of credit\): starting"):
        await python("print('out of credit'); sys.exit('starting')", parse=failing).execute("")


async def test_a_key_arrives_only_through_env_and_is_not_repeated(monkeypatch):
    monkeypatch.setenv("OTHER_API_KEY", "other-secret")
    code = "sys.exit(os.environ['MY_API_KEY'] + os.environ.get('OTHER_API_KEY', ' alone'))"
    with pytest.raises(TeamRunnerError, match=r"\[redacted\] alone"):
        await python(code, env={"MY_API_KEY": "my-own-secret"}).execute("")


async def test_an_error_that_parse_raises_repeats_no_key():
    executor = python("print(os.environ['KEY'])", env={"KEY": "my-own-secret"}, parse=float)
    assert "[redacted]" in (await run_with(executor)).rejected_tasks[0].error


async def test_too_much_output_is_an_error_but_a_long_log_is_not(monkeypatch):
    monkeypatch.setattr(command, "MAX_OUTPUT_BYTES", 1_000)
    assert await python("print('x' * 2_000, file=sys.stderr); print('ok')").execute("") == "ok"
    with pytest.raises(TeamRunnerError, match="over 1,000 bytes"):
        await python("print('x' * 2_000)").execute("")


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["no-such-agent"], "no program"), ("claude -p", "list of words"), ([], "empty")],
)
def test_a_command_that_cannot_run_is_refused_at_once(argv, message):
    with pytest.raises(TeamConfigError, match=message):
        CommandExecutor(argv)
