"""Make the pictures in docs/images again: `python scripts/pictures.py`.

The engine, tools, worktrees and checks are real. The model is a script, and so are its delays,
tokens and prices. It needs the `dev` extra, git and chromium, and uses pngquant if that is there.
"""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import anyio
from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import TerminalTheme

import teamrunner as tr
from teamrunner.cli.board import Board
from teamrunner.core.timeline import Timeline
from teamrunner.llm.protocol import LLMResponse, Message, ToolCall

IMAGES = Path(__file__).parent.parent / "docs" / "images"
GOAL = "Add paging to the search endpoint"
REPOSITORY = {
    ".gitignore": "__pycache__/\n",
    "search.py": "def search(rows, word):\n    return [row for row in rows if word in row]\n",
    "test_search.py": """import unittest
from search import search

class Search(unittest.TestCase):
    def test_the_first_match_is_found(self):
        self.assertEqual(search(["ab", "b", "ac"], "a"), ["ab", "ac"])
""",
}
PAGED = """from cursor import decode
from limits import page_size

def search(rows, word, cursor=None, size=None):
    start = decode(cursor) if cursor else {}
    return [row for row in rows if word in row][start : start + page_size(size)]
"""
# Each task's description, what it needs, its file, and what each attempt writes there.
TASKS = {
    "cursor": ("Encode and decode an opaque cursor", [], "cursor.py", [
        "def encode(start):\n    return hex(start)\n\ndef decode(text):\n    return int(text, 16)\n"
    ]),
    "limits": ("Keep the page size between 1 and 100", [], "limits.py", [
        "def page_size(asked):\n    return min(max(asked or 20, 1), 100)\n"
    ]),
    "endpoint": ("Return one page of results from search()", ["cursor", "limits"], "search.py", [
        PAGED.format(1), PAGED.format(0)
    ]),
    "docs": ("Document the cursor and size parameters", ["limits"], "paging.md", [
        "Pass `cursor` and `size`.\n", "Pass `cursor` and `size`, which is 20 unless given.\n"
    ]),
    "client": ("Let the client walk through all pages", ["endpoint"], "client.py", [
        "def pages(get):\n    start = 0\n    while page := get(start):\n"
        "        yield page\n        start += len(page)\n"
    ]),
    "changelog": ("Describe the change for users", ["endpoint", "docs"], "CHANGELOG.md", [
        "- Search results come in pages.\n"
    ]),
}  # fmt: skip
THEME = TerminalTheme(
    (14, 17, 22),
    (230, 233, 239),
    [(14, 17, 22), (255, 129, 137), (86, 209, 136), (235, 181, 82),
     (127, 176, 255), (210, 168, 255), (104, 214, 222), (230, 233, 239)],
)  # fmt: skip
TERMINAL = """<meta charset="utf-8"><pre style="width: fit-content; margin: 0; padding: 20px 24px;
border-radius: 10px; background: {background}; color: {foreground};
font: 14px/1.55 'JetBrains Mono', 'DejaVu Sans Mono', monospace">{code}</pre>"""


class ScriptedModel:
    async def complete(self, request):
        call = tr.current_call()
        step = sum(message.role == "assistant" for message in request.messages)
        reply = self._reply(call, step)
        dice = zlib.crc32(f"{call.task and call.task.id} {call.role} {step}".encode()) % 100
        words = reply.text.split(" ")
        for word in words:
            await anyio.sleep((1 + dice / 50) / len(words))
            if request.on_text:
                request.on_text(f"{word} ")
        read, written = 2_400 + 900 * step + 11 * dice, 120 + 5 * dice
        cached = 2_048 if step else 0
        cost = (3 * (read - cached) + 0.3 * cached + 15 * written) / 1e6
        return LLMResponse(reply, tr.Usage(read, written, cached, 1, cost))

    def _reply(self, call, step):
        if call.task is None:
            plan = [{"id": k, "description": v[0], "depends_on": v[1]} for k, v in TASKS.items()]
            output = "Search now returns pages of 20 results, with a cursor for the next."
            return Message(
                "assistant", json.dumps({"tasks": plan}) if call.output_schema else output
            )
        _, _, path, versions = TASKS[call.task.id]
        if call.role is tr.TeamRole.REVIEWER:
            passes = call.attempt == len(versions)
            feedback = "The diff does what the task asks." if passes else "State the default size."
            return Message("assistant", json.dumps({"feedback": feedback, "approved": passes}))
        if step == 2:
            return Message("assistant", f"I wrote {path}, and left the other callers as they were.")
        tool, arguments = "read", {"path": "search.py"}
        if call.task.id == "changelog":
            question = "Should the changelog call the default page size a breaking change?"
            tool, arguments = "ask_user", {"question": question}
        elif step == 1:
            tool, arguments = "write", {"path": path, "content": versions[call.attempt - 1]}
        return Message("assistant", "", (ToolCall(f"call-{step}", tool, json.dumps(arguments)),))


def make_runner(folder, max_rounds=3):
    repository = folder / "repository"
    repository.mkdir()
    for name, text in REPOSITORY.items():
        (repository / name).write_text(text)
    identity = ["-c", "user.name=teamrunner", "-c", "user.email=teamrunner@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add search"]):
        subprocess.run(["git", *identity, *command], cwd=repository, check=True)
    config = tr.TeamConfig(schedule="pipelined", synthesize=True, max_rounds=max_rounds)
    tests = tr.CommandCheck(f"{shlex.quote(Path(sys.executable).name)} -m unittest")
    runner = tr.TeamRunner.with_agent(
        tr.AgentTeam("search", config),
        tr.Agent(ScriptedModel(), ask_user=True),
        repository,
        isolation=tr.GitWorktrees(repository),
        checks=[tests],
        final_checks=[tests],
        store=tr.SQLiteStore(folder / "runs.db"),
    )
    runner.add_lead("lead")
    runner.add_worker("worker")
    runner.add_worker("worker")
    runner.add_reviewer("reviewer")
    return runner


async def run_and_watch(runner):
    """Return the board, as HTML, from the middle of the run."""
    board = None
    async with runner.stream(GOAL, run_id="paging") as run:
        async for event in run:
            if event.type == "run_started":
                progress = Timeline(event)
            progress.apply(event)
            if event.type == "task_rejected" and event.task_id == "docs":
                console = Console(file=io.StringIO(), record=True, width=100, height=24)
                console.print(Board(progress))
                board = console.export_html(theme=THEME, code_format=TERMINAL, inline_styles=True)
    assert run.result.stop_reason == "waiting", run.result.error
    return board


def photograph(board, address):
    quiet = ["background-networking", "component-update", "sync"]
    flags = [*(f"--disable-{name}" for name in quiet), "--no-first-run"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1100, "height": 800}, device_scale_factor=1.5)
        # A terminal gives each glyph one cell, whichever font it comes from.
        cell = r'<span style="display: inline-block; width: 1ch">\g<0></span>'
        page.set_content(re.sub(r"[^\x00-\x7f]", cell, board))
        page.locator("pre").screenshot(path=IMAGES / "board.png", omit_background=True)
        page.goto(address.replace("#", "?run=paging#"))
        page.wait_for_selector(".question button:enabled")
        box = page.locator("#steer").bounding_box()
        top = {"x": 0, "y": 0, "width": 1100, "height": box["y"] + box["height"] + 13}
        page.screenshot(path=IMAGES / "page.png", clip=top, full_page=True)
    if shutil.which("pngquant"):
        pictures = [IMAGES / "board.png", IMAGES / "page.png"]
        subprocess.run(["pngquant", "--force", "--nofs", "--ext", ".png", *pictures], check=True)


def main():
    IMAGES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["XDG_DATA_HOME"] = str(folder / "data")
        board = anyio.run(run_and_watch, make_runner(folder))
        command = [sys.executable, "-m", "teamrunner", "ui", "--store", "runs.db"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as ui:
            try:
                photograph(board, ui.stdout.readline().strip())
            finally:
                ui.terminate()


if __name__ == "__main__":
    main()
