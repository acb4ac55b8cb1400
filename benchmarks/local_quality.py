"""How well a model plans, works and reviews with the built-in prompts.

    python benchmarks/local_quality.py --model local/small

Prints every output and verdict. Whether an output meets its goal is for the reader to judge.
"""

import argparse
import time

import anyio
from local_quality_cases import HELD_OUT, TUNING, Review

from teamrunner import Agent, AgentTeam, TeamConfig, TeamRole, TeamRunner, TeamRunnerError


async def run_goals(agent: Agent, goals: list[str]) -> None:
    done = 0
    for goal in goals:
        runner = TeamRunner.with_agent(AgentTeam("goals", TeamConfig(synthesize=True)), agent)
        runner.add_lead("lead")
        runner.add_worker("worker")
        runner.add_reviewer("reviewer")
        print(f"\nGOAL {goal}", flush=True)
        start = time.monotonic()
        try:
            result = await runner.run_until_done(goal)
        except TeamRunnerError as error:
            print(f"failed: {error}")
            continue
        done += result.success
        for task in runner.task_board:
            print(f"  {task.id} [{task.status}, {task.attempts} attempts] {task.description}")
            print(f"    {task.result!r}\n    {task.error or task.feedback}")
        print(f"{result.stop_reason} in {time.monotonic() - start:.0f} s\n{result.output}")
    print(f"\nGoals that ended done: {done} of {len(goals)}\n", flush=True)


async def judge(agent: Agent, goal: str, task: str, answer: str) -> bool | None:
    """Have the reviewer judge the answer. `None` means that it gave no verdict."""

    async def worker(prompt: str) -> str:
        return answer

    runner = TeamRunner.with_agent(AgentTeam("reviews", TeamConfig(max_rounds=1)), agent)
    runner.team.add_member("worker", TeamRole.WORKER)
    runner.bind_session("worker", worker)
    runner.add_reviewer("reviewer")
    await runner.run_until_done(goal, tasks=[task])
    (judged,) = runner.task_board
    verdict = judged.history[-1].verdict
    print(f"{task} {answer!r}\n    {verdict or judged.error}", flush=True)
    return verdict.approved if verdict else None


async def run_reviews(agent: Agent, reviews: list[Review]) -> None:
    approved = rejected = 0
    for review, other in zip(reviews, reviews[1:] + reviews[:1], strict=True):
        # As in a real run, the goal asks for more than the task under review does.
        goal = f"{review.task} {other.task}"
        approved += await judge(agent, goal, review.task, review.right) is True
        rejected += await judge(agent, goal, review.task, review.wrong) is False
    print(f"\nRight results approved: {approved} of {len(reviews)}")
    print(f"Wrong results rejected: {rejected} of {len(reviews)}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local/small")
    parser.add_argument("--tuning", action="store_true", help="use the cases meant for tuning")
    parser.add_argument("--only", choices=["goals", "reviews"])
    options = parser.parse_args()
    cases = TUNING if options.tuning else HELD_OUT
    async with Agent(options.model) as agent:
        if options.only != "reviews":
            await run_goals(agent, cases.goals)
        if options.only != "goals":
            await run_reviews(agent, cases.reviews)


if __name__ == "__main__":
    anyio.run(main)
