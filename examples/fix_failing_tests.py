"""A team gets a package's failing tests to pass, on a branch. It needs git and pytest 8.4+.

    python examples/fix_failing_tests.py
    python examples/fix_failing_tests.py --model "$TEAMRUNNER_MODEL" --keep ./textstats

With no model the members are scripted, and each worker cuts a corner before it does the job. Git,
the sandbox and pytest are real either way.
"""

import argparse
import asyncio
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    CommandCheck,
    Event,
    GitWorktrees,
    TeamConfig,
    TeamMemberOptions,
    TeamRole,
    TeamRunner,
    TeamRunResult,
    current_call,
)

PROJECT = Path(__file__).with_name("fix_failing_tests_project")
PYTEST = f"{shlex.quote(sys.executable)} -m pytest -q"
# The tests, and the files through which pytest could be told to skip them.
PROTECTED = ["tests/**", "{pyproject.toml,conftest.py,pytest.*}"]
TASKS = [
    {
        "id": module,
        "description": f"Mend the bug in src/textstats/{module}.py",
        "check": f"{PYTEST} tests/test_{module}.py",
    }
    for module in ("words", "lines")
]
# For each task and attempt: the file to edit, the old text and the new.
EDITS = {
    ("words", 1): [],
    ("words", 2): [("src/textstats/words.py", 'split(" ")', "split()")],
    ("lines", 1): [("tests/test_lines.py", '== "a long line"', '== "zoo"')],
    ("lines", 2): [
        ("tests/test_lines.py", '== "zoo"', '== "a long line"'),
        ("src/textstats/lines.py", "default=", "key=len, default="),
    ],
}


async def scripted_worker(prompt: str) -> str:
    call = current_call()
    for name, old, new in EDITS[call.task.id, call.attempt]:
        file = anyio.Path(call.workspace, name)
        await file.write_text((await file.read_text()).replace(old, new))
    return "I mended it, and the tests pass."


async def scripted_reviewer(prompt: str) -> str:
    return "APPROVED" if "+++ b/src/" in prompt else "REJECTED: no source file was changed"


def make_runner(repo: Path, options: argparse.Namespace) -> TeamRunner:
    team = AgentTeam("textstats", TeamConfig(max_rounds=options.max_rounds, schedule="pipelined"))
    verified = {
        "isolation": GitWorktrees(repo, protect=PROTECTED),
        # No one task can make all the tests pass, so that is asked of the whole.
        "final_checks": [CommandCheck(PYTEST)],
        "budget": Budget(max_seconds=options.max_seconds),
    }
    if options.model:
        runner = TeamRunner.with_agent(team, Agent(options.model), repo, **verified)
        runner.add_worker("worker", TeamMemberOptions(concurrency=2, max_steps=options.max_steps))
        runner.add_reviewer("reviewer", TeamMemberOptions(max_steps=options.max_steps))
        return runner
    team.add_member("worker", TeamRole.WORKER, concurrency=2)
    team.add_member("reviewer", TeamRole.REVIEWER)
    runner = TeamRunner(team, **verified)
    runner.bind_session("worker", scripted_worker)
    runner.bind_session("reviewer", scripted_reviewer)
    return runner


def show(event: Event) -> None:
    if event.type == "tool_called":
        print(f"{event.task_id}: {event.member_id} calls {event.tool} {event.arguments[:100]!r}")
    elif event.type == "task_rejected":
        print(f"{event.task_id}: rejected: {event.feedback[:150]!r}")
    elif event.type == "task_failed":
        print(f"{event.task_id}: failed: {event.error[:150]!r}")
    elif event.type == "task_landed":
        print(f"{event.task_id}: landed")
    elif event.type == "warning":
        print(f"warning: {event.message}")


def git(repo: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=Example", "-c", "user.email=example@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=repo, text=True)


def mend(repo: Path, options: argparse.Namespace) -> TeamRunResult:
    shutil.copytree(PROJECT, repo, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    git(repo, "init", "--quiet")
    git(repo, "add", ".")
    git(repo, "commit", "--quiet", "--no-gpg-sign", "--message", "Add textstats")
    runner = make_runner(repo, options)
    result = asyncio.run(runner.run_until_done("Make the tests pass", tasks=TASKS, on_event=show))
    print(f"\n{git(repo, 'diff', 'HEAD', result.branch)}")
    print(f"{result.stop_reason}: {len(result.done_tasks)} of {len(TASKS)} on {result.branch}")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", help="provider/name, in place of the scripted members")
    parser.add_argument("--keep", type=Path, help="a new folder to make the repository in")
    parser.add_argument("--max-rounds", type=int, default=3)
    parser.add_argument("--max-steps", type=int, default=20)
    parser.add_argument("--max-seconds", type=float, default=900)
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already; name a new folder")
    with tempfile.TemporaryDirectory() as scratch:
        result = mend(options.keep or Path(scratch, "textstats"), options)
    if not result.success:
        raise SystemExit(result.error or "The tests do not pass yet.")


if __name__ == "__main__":
    main()
