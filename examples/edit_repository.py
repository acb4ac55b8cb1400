"""A team mends a bug in a small repository, in a private copy that lands once it is approved.

Name a model in TEAMRUNNER_MODEL, and set its key. The repository is made in a temporary folder.
"""

import asyncio
import os
import subprocess
import tempfile
from pathlib import Path

from teamrunner import Agent, AgentTeam, Event, Permissions, TeamRunner

MODEL = os.environ["TEAMRUNNER_MODEL"]
GOAL = "median() in stats.py is wrong for an even number of values. Mend it, and add a test."
FILES = {
    ".gitignore": "__pycache__/\n",
    "stats.py": """\
def median(values):
    ordered = sorted(values)
    return ordered[len(ordered) // 2]
""",
    "test_stats.py": """\
import unittest

from stats import median


class MedianTest(unittest.TestCase):
    def test_odd_number_of_values(self):
        self.assertEqual(median([3, 1, 2]), 2)
""",
}


def git(repository: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=repository, text=True)


def show(event: Event) -> None:
    if event.type == "tool_called":
        print(f"{event.member_id}: {event.tool} {event.arguments[:80]!r}")


async def mend(repository: Path) -> None:
    # Where there is no sandbox, bash is refused, and the team works with the file tools alone.
    agent = Agent(MODEL, permissions=Permissions(only=["write(*.py)"]))
    runner = TeamRunner.with_agent(AgentTeam("stats"), agent, repository)
    runner.add_lead("lead")
    runner.add_worker("worker")
    runner.add_reviewer("reviewer")
    result = await runner.run_until_done(GOAL, on_event=show)
    print(f"\n{result.output}\n\n{result.stop_reason}, {result.usage.total_tokens:,} tokens")
    if not result.success:
        raise SystemExit(result.error or "The reviewer did not approve the work.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder)
        for name, text in FILES.items():
            (repository / name).write_text(text)
        git(repository, "init", "--quiet")
        git(repository, "add", ".")
        asyncio.run(mend(repository))
        git(repository, "add", "--intent-to-add", ".")
        print(git(repository, "diff"))


if __name__ == "__main__":
    main()
