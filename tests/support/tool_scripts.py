"""Having a built-in agent make given calls of the workspace tools."""

from tests.support.agent_runs import session_for
from tests.support.model_server import ModelServer, Reply


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def script(results, *steps):
    """A model that makes one call a turn. A function among them gets the last result."""
    left = list(steps)

    def reply(request):
        results.extend(request.tool_results[-1:])
        while left:
            step = left.pop(0)
            if call := step(results[-1]) if callable(step) else step:
                return Reply(tool_calls=[call])
        return "Done"

    return reply


async def work(folder, *steps, **options):
    """Return the result of each call."""
    with ModelServer(script(results := [], *steps)) as server:
        await session_for(server, folder, **options).execute("Work")
    return results


def read(path):
    return "read", {"path": path}


def write(path, content):
    return "write", {"path": path, "content": content}


def edit(path, old, new):
    return "edit", {"path": path, "old_string": old, "new_string": new}


def grep(pattern, path="."):
    return "grep", {"pattern": pattern, "path": path}


def bash(command):
    return "bash", {"command": command}
