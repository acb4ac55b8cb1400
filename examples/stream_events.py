"""Watch a pipelined run, and post a task while it goes on. It needs no model and no key."""

import anyio

from teamrunner import AgentTeam, TeamConfig, TeamRole, TeamRunner, current_call
from teamrunner.events import TaskApproved, TaskFailed, TaskStarted


async def main() -> None:
    posted = anyio.Event()

    async def worker(prompt: str) -> str:
        call = current_call()
        assert call.task is not None
        if call.task.id == "fetch" and call.attempt == 1:
            raise ConnectionError("the source is busy")
        if call.task.id == "index":
            await posted.wait()  # Stands for slow work: the other tasks do not wait for it.
        return f"{call.task.description}: finished"

    team = AgentTeam("report", TeamConfig(schedule="pipelined"))
    team.add_member("worker", TeamRole.WORKER, concurrency=2)
    runner = TeamRunner(team)
    runner.bind_session("worker", worker)

    tasks = [
        {"id": "index", "description": "Index the archive"},
        {"id": "fetch", "description": "Fetch the figures"},
    ]
    async with runner.stream("Prepare the report", tasks=tasks) as run:
        async for event in run:
            match event:
                case TaskStarted():
                    print(f"{event.task_id}: attempt {event.attempt}")
                case TaskFailed():
                    print(f"{event.task_id}: {event.error}")
                case TaskApproved():
                    print(f"{event.task_id}: approved")
                    if event.task_id == "fetch":
                        run.task_board.post("Chart the figures", id="chart", depends_on=["fetch"])
                        posted.set()
    print(f"{run.result.stop_reason}: {len(run.result.done_tasks)} tasks")


if __name__ == "__main__":
    anyio.run(main)
