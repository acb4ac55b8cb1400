"""teamrunner, with its built-in agents, and its defaults but for `max_tasks` and concurrency."""

from benchmarks.workload import KEY, MODEL, goal
from teamrunner import Agent, AgentTeam, TeamConfig, TeamMemberOptions, TeamRunner


async def run(url: str, tasks: int, slots: int) -> list[str]:
    team = AgentTeam("benchmark", TeamConfig(max_tasks=tasks))
    runner = TeamRunner.with_agent(team, Agent(f"openai/{MODEL}", base_url=url, api_key=KEY))
    runner.add_lead("lead")
    runner.add_worker("worker", TeamMemberOptions(concurrency=slots))
    runner.add_reviewer("reviewer")
    result = await runner.run_until_done(goal(tasks))
    return [task.result for task in result.done_tasks]
