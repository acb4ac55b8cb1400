"""A lead, a worker and a reviewer that are plain Python. It needs no model and no key."""

import asyncio
import json

from teamrunner import AgentTeam, TeamRole, TeamRunner, current_call


async def lead(prompt: str) -> str:
    tasks = [
        {"id": "install", "description": "Explain how to install"},
        {"id": "upgrade", "description": "Explain how to upgrade", "depends_on": ["install"]},
    ]
    return json.dumps({"tasks": tasks})


class Writer:
    """An object with `execute` serves as well as a function. Call your own model here."""

    async def execute(self, prompt: str) -> str:
        call = current_call()
        assert call.task is not None
        call.report_usage(input_tokens=len(prompt) // 4, output_tokens=10)
        text = f"To {call.task.id}, run the installer."
        return f"{text} Example: ./setup --{call.task.id}" if call.task.feedback else text


async def reviewer(prompt: str) -> str:
    task = current_call().task
    assert task is not None
    return "APPROVED" if "Example:" in (task.result or "") else "REJECTED: add an example"


async def main() -> None:
    team = AgentTeam("docs")
    team.add_member("lead", TeamRole.LEAD)
    team.add_member("writer", TeamRole.WORKER, concurrency=2)
    team.add_member("reviewer", TeamRole.REVIEWER)

    runner = TeamRunner(team)
    runner.bind_session("lead", lead)
    runner.bind_session("writer", Writer())
    runner.bind_session("reviewer", reviewer)

    result = await runner.run_until_done("Write the set-up guide")
    print(result.output)
    print(f"\n{result.stop_reason} after {result.rounds} rounds and {result.usage.calls} calls")


if __name__ == "__main__":
    asyncio.run(main())
