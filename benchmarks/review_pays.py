"""Does review pay? One attempt at HumanEval, beside three with a reviewer and three with checks.

    python -m benchmarks.review_pays HumanEval.jsonl.gz --model local/small

All three ways start from the same first attempt. The problems' own tests, which no member or check
sees, score the last result. Each problem is saved as it ends, and the command goes on from there.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import anyio

from benchmarks.review_pays_problems import Problem, passes_tests, read_problems, try_examples
from teamrunner import (
    Agent,
    AgentRegistry,
    AgentTeam,
    TeamConfig,
    TeamRole,
    TeamRunner,
    TeamRunnerError,
    TeamRunResult,
    TeamTask,
    Verdict,
    current_call,
)
from teamrunner.workspace.sandbox import Sandbox, find_sandbox

GOAL = "Write a correct Python function."
TASK = "Write this function. Reply with its code in one block, and leave the docstring out.\n\n"
ATTEMPTS = 3
WAYS = {
    "once": "One attempt",
    "reviewer": "Three attempts, a model reviews",
    "checks": "Three attempts, the docstring's examples check",
}

Row = dict[str, Any]


async def attempt(
    agent: Agent, sandbox: Sandbox, problem: Problem, way: str, first: TeamTask | None = None
) -> tuple[TeamRunResult, TeamTask]:
    """Run the problem one way. Its first attempt is `first`'s, if that is given."""
    session = agent.session_for_agent(None, AgentRegistry().get("worker"))

    async def worker(prompt: str) -> str:
        if first is None or current_call().attempt > 1:
            return await session.execute(prompt)
        if first.result is None:
            raise RuntimeError(first.error)
        return first.result

    async def docstring_examples(task: TeamTask, workspace: Path | None) -> Verdict:
        return await try_examples(sandbox, problem, task.result or "")

    team = AgentTeam(way, TeamConfig(max_rounds=1 if way == "once" else ATTEMPTS))
    team.add_member("worker", TeamRole.WORKER)
    checks = [docstring_examples] if way == "checks" else []
    runner = TeamRunner.with_agent(team, agent, checks=checks)
    runner.bind_session("worker", worker)
    if way == "reviewer":
        runner.add_reviewer("reviewer")
    result = await runner.run_until_done(GOAL, tasks=[TASK + problem.prompt.strip()])
    (task,) = runner.task_board
    # A reviewer that gives no verdict is an outcome. A bad key or no credit is not.
    if result.stop_reason == "error" and not (task.status == "in-review" and task.error):
        raise RuntimeError(f"{problem.task_id}: {result.error}")
    return result, task


async def compare(agent: Agent, sandbox: Sandbox, problem: Problem) -> Row:
    reference = await try_examples(sandbox, problem, problem.prompt + problem.canonical_solution)
    row: Row = {
        "problem": problem.task_id,
        "examples": len(problem.examples),
        "examples_sound": reference.approved,
    }
    first, first_tokens = None, 0
    for way in WAYS:
        result, task = await attempt(agent, sandbox, problem, way, first)
        row[way] = {
            "stop_reason": result.stop_reason,
            "right": await passes_tests(sandbox, problem, task.result or ""),
            "attempts": task.attempts,
            "errors": sum(made.error is not None for made in task.history),
            "tokens": first_tokens + result.usage.total_tokens,
        }
        for made in task.history:
            print(f"{problem.task_id} {way} {made.number}: {made.result or made.error!r}")
            print(f"    {made.verdict}", flush=True)
        if first is None:
            first, first_tokens = task, result.usage.total_tokens
    return row


def table(rows: list[Row]) -> str:
    lines = [
        f"| {len(rows)} problems | Done and right | Done but wrong | Not done (of those, right) "
        "| Wrong made right | Right made wrong | Tokens |",
        "|---" * 7 + "|",
    ]
    for way, title in WAYS.items():
        done = [row[way]["right"] for row in rows if row[way]["stop_reason"] == "done"]
        left = [row[way]["right"] for row in rows if row[way]["stop_reason"] != "done"]
        changes = [(row["once"]["right"], row[way]["right"]) for row in rows]
        cells = [
            title,
            sum(done),
            len(done) - sum(done),
            f"{len(left)} ({sum(left)})",
            changes.count((False, True)),
            changes.count((True, False)),
            f"{sum(row[way]['tokens'] for row in rows):,}",
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    bare = sum(not row["examples"] for row in rows)
    unsound = sum(not row["examples_sound"] for row in rows)
    # Each way counts the first attempt, which was made once.
    errors = sum(row[way]["errors"] for row in rows for way in WAYS)
    errors -= sum(row["once"]["errors"] for row in rows) * (len(WAYS) - 1)
    lines += ["", f"Attempts that ended in an error, such as a reply cut at its cap: {errors}"]
    lines += [f"Problems with no example that could be read: {bare}"]
    lines += [f"Problems with an example that the reference solution fails: {unsound}"]
    return "\n".join(lines)


async def measure(agent: Agent, model: str, problems: list[Problem], progress: Path) -> list[Row]:
    """Return a row for each problem, making only those that `progress` lacks for this model."""
    file = anyio.Path(progress)
    await file.touch()
    stored = map(json.loads, (await file.read_text(encoding="utf-8")).splitlines())
    rows = {row["problem"]: row for row in stored if row["model"] == model}
    if missing := [problem for problem in problems if problem.task_id not in rows]:
        if not (sandbox := await find_sandbox()):
            raise RuntimeError("a model's code runs only in the sandbox; install bubblewrap")
        async with agent, await file.open("a", encoding="utf-8") as saved:
            for problem in missing:
                rows[problem.task_id] = {"model": model, **await compare(agent, sandbox, problem)}
                await saved.write(json.dumps(rows[problem.task_id]) + "\n")
                await saved.flush()
    return [rows[problem.task_id] for problem in problems]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="HumanEval.jsonl.gz, from openai/human-eval")
    parser.add_argument("--model", default="local/small")
    parser.add_argument("--base-url")
    parser.add_argument("--every", type=int, default=4, help="take every Nth problem")
    parser.add_argument("--max-output-tokens", type=int, default=512)
    parser.add_argument("--progress", type=Path, default=Path("review_pays.jsonl"))
    options = parser.parse_args()
    try:
        problems = read_problems(options.data)[:: options.every]
        agent = Agent(
            options.model, base_url=options.base_url, max_output_tokens=options.max_output_tokens
        )
        print(table(anyio.run(measure, agent, options.model, problems, options.progress)))
    except (OSError, RuntimeError, ValueError, TeamRunnerError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
