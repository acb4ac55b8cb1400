"""The command's default team, with its journal. Only a goal of over 50 tasks needs a setting."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.team_workload import WORKERS, goal, read_part
from benchmarks.workload import KEY, MODEL
from teamrunner import Agent, SQLiteStore, TeamConfig, TeamRunner
from teamrunner.runner.spec import DEFAULT_CONFIG


async def run(url: str, tasks: int) -> None:
    agent = Agent(f"openai/{MODEL}", base_url=url, api_key=KEY, tools=[read_part])
    config = TeamConfig(**DEFAULT_CONFIG, max_tasks=max(tasks, TeamConfig().max_tasks))
    with TemporaryDirectory() as folder:
        store = SQLiteStore(Path(folder, "runs.db"))
        runner = TeamRunner.create(agent, workers=WORKERS, config=config, store=store)
        async with runner.stream(goal(tasks)) as events:
            async for _ in events:
                pass
    if not events.result.success:
        raise RuntimeError(f"the run ended with {events.result.stop_reason}: {events.result.error}")
