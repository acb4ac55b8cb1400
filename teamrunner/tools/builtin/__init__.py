"""The tools that an agent gets with a workspace."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from teamrunner.tools.builtin import bash, files, search
from teamrunner.tools.builtin.access import Workspace, spellings
from teamrunner.tools.permissions import bash_default
from teamrunner.tools.schemas import closed_object
from teamrunner.tools.tool import GuardedTool, Tool, ToolError
from teamrunner.workspace.sandbox import Sandbox

SHELL = "Run a command in a new shell in the workspace. Background jobs end with it."
_SANDBOXED = {False: " There is no network, and git can only read.", True: " Git can only read."}
_TYPE_WORDS = {"string": "a string", "integer": "a whole number from 0 up", "boolean": "a boolean"}


def workspace_tools(workspace: Workspace, sandbox: Sandbox | None) -> list[Tool]:
    """Return the built-in tools for one call. Making them touches no file."""
    root = workspace.root

    async def run_command(command: str, **options: Any) -> str:
        command = workspace.mask.restore(command)
        async with workspace.reads.own_command(root):
            return await bash.run(root, sandbox, command, **options)

    def path_of(arguments: dict[str, Any]) -> Sequence[str]:
        return spellings(root, arguments.get("path", "."))

    file_tool = partial(_Builtin, subject=path_of, kind="path", default="allow")
    path = _argument("string", "File path, relative to the workspace")
    within = _argument("string", "Folder or file to search; default: the whole workspace")
    offset = _argument("integer", "First line to show, from 1")
    limit = _argument("integer", "Number of lines to show")
    old = _argument("string", "The exact text, without line numbers")
    new = _argument("string", "The text to put in its place")
    glob = _argument("string", "Such as *.py, src/**/*.{ts,tsx}, or * for all")
    regex = _argument("string", "Regular expression")
    only = _argument("string", "Search only these files, such as *.py")
    case = _argument("boolean", "Default: false")
    command = _argument("string", "The command line")
    timeout = _argument("integer", f"Seconds; default: {bash.DEFAULT_SECONDS}")
    return [
        file_tool(
            "read",
            "Read a text file, an image or a PDF. Each line is shown after its number and a tab.",
            closed_object({"path": path}, {"offset": offset, "limit": limit}),
            partial(files.read, workspace),
        ),
        file_tool(
            "write",
            "Create a file, or replace all of its content. Missing folders are created.",
            closed_object({"path": path, "content": _argument("string", "The whole new content")}),
            partial(files.write, workspace),
        ),
        file_tool(
            "edit",
            "Replace one piece of text in a file. It must occur exactly once.",
            closed_object({"path": path, "old_string": old, "new_string": new}),
            partial(files.edit, workspace),
        ),
        file_tool(
            "glob",
            "List the files whose path matches a pattern. Skips files that git ignores.",
            closed_object({"pattern": glob}, {"path": within}),
            partial(search.glob, workspace),
        ),
        file_tool(
            "grep",
            "Find the lines that match a regular expression. Skips files that git ignores.",
            closed_object({"pattern": regex}, {"path": within, "glob": only, "ignore_case": case}),
            partial(search.grep, workspace),
        ),
        _Builtin(
            "bash",
            SHELL + (_SANDBOXED[sandbox.has_network] if sandbox else ""),
            closed_object({"command": command}, {"timeout": timeout}),
            run_command,
            subject=lambda arguments: [arguments["command"]],
            kind="command",
            default=bash_default(sandbox),
        ),
    ]


def _argument(kind: str, description: str) -> dict[str, str]:
    return {"type": kind, "description": description}


class _Builtin(GuardedTool):
    """A tool whose function and subject both see arguments of the types in its schema."""

    def _validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # Models send null for an argument that they mean to leave out.
        given = super()._validate({k: v for k, v in arguments.items() if v is not None})
        properties = self.schema.parameters["properties"]
        return {name: _typed(name, properties[name]["type"], given[name]) for name in given}


def _typed(name: str, kind: str, value: object) -> object:
    """Return the value as its type. Small models put numbers and booleans in quotes."""
    if kind == "string":
        if isinstance(value, str):
            return value
    elif kind == "boolean":
        if (word := str(value).lower()) in ("true", "false"):
            return word == "true"
    elif (digits := str(value).removesuffix(".0")).isdecimal() and len(digits) < 20:
        return int(digits)
    raise ToolError(f'"{name}" must be {_TYPE_WORDS[kind]}, not {value!r:.80}')
