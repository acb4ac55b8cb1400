import asyncio
import json
import os
import signal
import sys
import tracemalloc

import anyio
import pytest
from blockbuster import blockbuster_ctx

from teamrunner.workspace.process import Finished, StartError, run_process

pytestmark = pytest.mark.anyio


def sh(command, **options):
    return run_process(["sh", "-c", command], **options)


async def test_a_child_gets_its_input_and_folder_and_reports_each_stream(workspace):
    finished = await sh("cat; pwd -P >&2; exit 3", stdin="naïve", cwd=workspace)
    assert finished == Finished(3, "naïve", f"{workspace.resolve()}\n", cut=False)


async def test_merged_streams_keep_their_order():
    finished = await sh("echo 1; echo 2 >&2; echo 3", merge_stderr=True)
    assert (finished.stdout, finished.stderr) == ("1\n2\n3\n", "")


async def test_a_child_given_no_input_does_not_wait_for_any():
    assert (await sh("cat")).status == 0


@pytest.mark.parametrize(("command", "size"), [("cat", 900_000), ("true", 0)])
async def test_large_input_hangs_neither_a_reader_nor_a_child_that_ignores_it(command, size):
    finished = await run_process([command], stdin="x" * 900_000)
    assert (finished.status, len(finished.stdout)) == (0, size)


async def test_bytes_that_are_not_text_are_replaced():
    assert (await sh(r"printf 'a\377b'")).stdout == "a\ufffdb"


async def test_huge_output_keeps_its_start_and_end_and_is_never_held_whole():
    await sh("true")
    tracemalloc.start()
    try:
        finished = await sh("echo first; head -c 50000000 /dev/zero; echo last", max_output=300)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert finished.cut
    assert finished.stdout.replace("\0", "") == "first\n\n[... 49,999,711 bytes cut ...]\nlast\n"
    assert peak < 5_000_000


@pytest.mark.parametrize("argv", [["no-such-program"], ["echo", "a\0b"]])
async def test_a_child_that_cannot_start_is_named(argv):
    with pytest.raises(StartError, match=f'cannot start "{argv[0]}"'):
        await run_process(argv)


async def test_a_time_out_kills_the_whole_group_and_keeps_the_output(workspace, lifeline):
    command = f"trap '' TERM; echo begun; {lifeline.hold} wait"
    finished = await lifeline.time_out(7, sh(command, cwd=workspace, seconds=7))
    assert (finished.status, finished.stdout) == (None, "begun\n")
    assert lifeline.released()


async def test_cancellation_kills_the_whole_group(workspace, lifeline):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: sh(f"{lifeline.hold} wait", cwd=workspace))
        await lifeline.held()
        tasks.cancel_scope.cancel()
    assert lifeline.released()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_an_asyncio_task_kills_the_whole_group(workspace, lifeline):
    task = asyncio.create_task(sh(f"{lifeline.hold} wait", cwd=workspace))
    await lifeline.held()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert lifeline.released()


@pytest.mark.slow
async def test_cancellation_while_a_child_starts_leaves_none(workspace, lifeline):
    for step in range(30):
        with anyio.move_on_after(step / 10_000) as scope:
            await sh(f"{lifeline.hold} wait", cwd=workspace)
        assert scope.cancelled_caught
    assert (await sh(lifeline.hold, cwd=workspace)).status == 0
    assert lifeline.released()


async def test_a_background_job_ends_with_the_child(workspace, lifeline):
    finished = await sh(f"{lifeline.hold} echo done", cwd=workspace)
    assert (finished.status, finished.stdout) == (0, "done\n")
    assert lifeline.released()


@pytest.mark.slow
async def test_a_daemon_that_holds_the_pipe_does_not_hold_the_call():
    code = "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True).pid)"
    finished = await run_process([sys.executable, "-c", code])
    os.kill(int(finished.stdout), signal.SIGKILL)
    assert finished.status == 0


async def test_more_children_run_at_once_than_the_shared_thread_pool_holds(workspace):
    anyio.to_thread.current_default_thread_limiter().total_tokens = 1
    os.mkfifo(workspace / "pipe")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: sh("echo met > pipe", cwd=workspace))
        assert (await sh("cat pipe", cwd=workspace)).stdout == "met\n"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_event_loop_is_never_blocked():
    with blockbuster_ctx("teamrunner"):
        assert (await sh("cat", stdin="hello")).stdout == "hello"
        assert (await sh("sleep 60", seconds=0.05)).status is None


async def environment_of_child(env=None):
    code = "import json, os; print(json.dumps(dict(os.environ)))"
    return json.loads((await run_process([sys.executable, "-c", code], env=env)).stdout)


async def test_a_child_inherits_no_credential_whatever_its_name(monkeypatch):
    secrets = {
        "OPENAI_API_KEY": "hidden",
        "ANTHROPIC_AUTH_TOKEN": "hidden",
        "AWS_SECRET_ACCESS_KEY": "/hidden",
        "GOOGLE_APPLICATION_CREDENTIALS": "/hidden.json",
        "TLS_KEY_PATH": "/hidden.pem",
        "SSH_AUTH_SOCK": "/hidden.sock",
        "DATABASE_URL": "postgres://app:hidden@db.invalid/app",
        "https_proxy": "http://me:hidden@proxy.invalid",
        "MY_GATEWAY": "hidden",
        "MY_ROOT": "hidden",
        "GIT_DIR": "/hidden/.git",
    }
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    assert not secrets.keys() & await environment_of_child()


async def test_a_child_inherits_toolchain_settings_and_gets_what_it_is_given(monkeypatch):
    settings = {"JAVA_HOME": "/opt/jdk", "GOPATH": "/go", "LANG": "C.UTF-8", "no_proxy": "a"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    given = {"OPENAI_API_KEY": "given", "GOPATH": "/other"}
    expected = {"PATH": os.environ["PATH"]} | settings | given
    assert expected.items() <= (await environment_of_child(given)).items()
