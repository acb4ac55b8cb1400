"""Scripted teams whose work is checked, with or without worktrees."""

import anyio.to_thread

from teamrunner import AgentTeam, TeamConfig, TeamRunner, Verdict, current_call
from tests.support.repositories import put

_RUNNER_OPTIONS = ("checks", "final_checks", "isolation", "store", "consensus")


def runner_of(worker, *, lead=None, reviewer=None, concurrency=1, **options):
    """Make a runner with members named for their roles. Options go to it or to its config."""
    own = {name: options.pop(name) for name in _RUNNER_OPTIONS if name in options}
    runner = TeamRunner(AgentTeam("team", TeamConfig(**options)), **own)
    for role, executor in {"lead": lead, "worker": worker, "reviewer": reviewer}.items():
        if executor is not None:
            runner.team.add_member(role, role, concurrency=concurrency)
            runner.bind_session(role, executor)
    return runner


async def run(runner, *tasks, **options):
    """Return the result and the events. With no tasks, the lead plans."""
    events = []
    options |= {"tasks": list(tasks) or None, "on_event": events.append}
    return await runner.run_until_done("The goal", **options), events


def warnings_in(events):
    return [event.message for event in events if event.type == "warning"]


async def write(files):
    """Write into the call's workspace, and return an answer."""
    await anyio.to_thread.run_sync(put, current_call().workspace, files)
    return f"Wrote {', '.join(files)}."


async def read(name, folder=None):
    """Return the text of a file in the call's workspace, or None."""
    file = anyio.Path(folder or current_call().workspace, name)
    return await file.read_text() if await file.exists() else None


async def own_file(prompt):
    """A worker that writes one file, named for its task."""
    return await write({f"{current_call().task.id}.txt": "done\n"})


async def says_good(subject, workspace):
    """A check, or a final check, on the text alone."""
    return Verdict("good" in getattr(subject, "result", subject), "Say good.")
