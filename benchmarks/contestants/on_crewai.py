"""A CrewAI Flow of one-task Crews, started with `akickoff`, as its docs advise for many at once."""

from crewai import LLM, Agent, Crew, Task
from crewai.flow.flow import Flow, listen, start

from benchmarks.workload import KEY, MODEL, ROLES, TIMEOUT, finish_all, goal, plan


async def run(url: str, tasks: int, slots: int) -> list[str]:
    llm = LLM(model=f"openai/{MODEL}", base_url=url, api_key=KEY, timeout=TIMEOUT)

    async def ask(role: str, prompt: str) -> str:
        # An agent holds the state of its one task, so calls at once cannot share it.
        agent = Agent(role=role, goal="Do your task.", backstory=ROLES[role], llm=llm)
        task = Task(description=prompt, expected_output="The answer.", agent=agent)
        return (await Crew(agents=[agent], tasks=[task]).akickoff()).raw

    class Team(Flow):
        @start()
        async def lead(self) -> list[str]:
            return await plan(ask, goal(tasks))

        @listen(lead)
        async def work(self, planned: list[str]) -> list[str]:
            return await finish_all(ask, planned, slots)

    return await Team().kickoff_async()
