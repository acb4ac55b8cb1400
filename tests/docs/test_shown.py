"""Each file that the manual shows is loaded, and each output that it shows is made again."""

import io
import json
import re
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from rich.console import Console

from teamrunner import (
    Agent,
    AgentRegistry,
    AgentTeam,
    PlannedTask,
    TeamConfig,
    TeamConfigError,
    TeamRole,
    TeamRunner,
    Usage,
    Verdict,
    load_team,
)
from teamrunner import events as ev
from teamrunner.cli import board
from teamrunner.cli.flags import EXAMPLE_MODEL as MODEL
from teamrunner.core.roster import MemberInfo
from teamrunner.core.timeline import Timeline
from teamrunner.testing import (
    ReplayMismatch,
    ScriptedExecutor,
    ScriptedModel,
    record,
    replay,
    tool_call,
)
from tests.core import test_tasks
from tests.support.docs_shell import teamrunner
from tests.support.manual import PAGES, blocks, name_of
from tests.support.model_server import Reply
from tests.support.obliging_model import oblige, purpose
from tests.support.repositories import commit, git, make_repository

RUN = ("run", "A goal", "--model", MODEL, "--run-id", "3f9c2a71be04")
SHOWN = [
    block
    for page in PAGES
    for block in blocks(page)
    if block.tried and block.language not in ("python", "sh")
]
CLAIMED = set()

pytestmark = pytest.mark.usefixtures("server")


def shows(page, opening):
    """Give the test, as `shown`, the text of the page's block that opens so."""

    def claim(test):
        found = [each for each in SHOWN if each.page.name == page and each.text.startswith(opening)]
        CLAIMED.update(found)
        texts = [each.text for each in found] or [f"no block of {page} opens with {opening}"]
        return pytest.mark.parametrize("shown", texts, ids=[page] * len(texts))(test)

    return claim


def test_no_block_is_left_without_a_test():
    left = [f"{name_of(block.page)}:{block.line}" for block in SHOWN if block not in CLAIMED]
    assert not left, "write a test here for each, with @shows"


def staffed(model, tools=(), **options):
    runner = TeamRunner.with_agent(AgentTeam("docs"), Agent(model, tools=tools), **options)
    runner.add_lead("lead")
    runner.add_worker("worker")
    return runner


@shows("agent-files.md", "name: scribe")
def test_an_agent_file(shown):
    Path("agent.yaml").write_text(shown)
    report = AgentRegistry().load("agent.yaml")
    assert [each.name for each in report.loaded] == ["scribe"]
    assert not report.warnings


@shows("team-files.md", "workspace: .")
def test_a_team_file(shown):
    repo = make_repository(Path("repo"), {"team.yaml": shown})
    runner = load_team(repo / "team.yaml", model=MODEL, trust=True)
    assert runner.team.members["coder"].concurrency == 4


@shows("team-files.md", "team.yaml: ")
def test_a_mistake_in_a_team_file(shown):
    Path("team.yaml").write_text("members: [{id: a}, {id: b, promt: Write}]")
    with pytest.raises(TeamConfigError) as raised:
        load_team("team.yaml", model=MODEL)
    assert f"{raised.value}\n" == shown


@shows("mcp-server.md", '{\n  "mcpServers"')
def test_an_mcp_clients_settings(shown):
    repo = make_repository(Path("repo").absolute(), {"README": ""})
    (entry,) = json.loads(shown.replace("/path/to/repo", str(repo)))["mcpServers"].values()
    assert Path(entry["command"]).name == "teamrunner"
    assert teamrunner(*entry["args"]) == 0


@shows("architecture.md", "stateDiagram")
def test_the_diagram_of_a_tasks_states(shown):
    assert "-->" in shown
    test_tasks.test_the_manual_draws_exactly_the_moves_that_a_task_can_make()


@shows("cli.md", "Write the migration guide")
def test_the_live_board(shown, monkeypatch):
    monkeypatch.setattr(board, "time", SimpleNamespace(time=lambda: 5, monotonic=lambda: 0.25))
    seats = (MemberInfo("worker", TeamRole.WORKER, 4), MemberInfo("reviewer", TeamRole.REVIEWER, 4))
    goal, *rows = shown.splitlines()
    progress = Timeline(ev.RunStarted(goal, "team", TeamConfig(), seats, (), None, {}))
    tasks = re.findall(r"(task-\d).*  (?:\(reviewed\) )?(.*)", "\n".join(rows))
    work = [{"task_id": id, "member_id": "worker", "call": id} for id, _ in tasks]
    review = [each | {"member_id": "reviewer"} for each in work]
    progress.apply(ev.Planned(tuple(PlannedTask(*task) for task in tasks)))
    for worker, reviewer in zip(work, review, strict=True):
        progress.apply(ev.TaskStarted(1, **worker))
        progress.apply(ev.TaskSubmitted("A result", **worker))
        progress.apply(ev.ReviewStarted(**reviewer))
    for event in (
        ev.TaskApproved("", **review[0]),
        ev.TaskRejected("Too short", **review[1]),
        ev.TaskStarted(2, **work[1]),
        ev.TextDelta("First rename the old settings and then run", **work[1]),
        ev.UsageReported(Usage(7_000, 700, calls=7, cost_usd=0.0018), **work[1]),
    ):
        progress.apply(event)
    console = Console(file=io.StringIO(), width=80, height=24)
    console.print(board.Board(progress))
    assert console.file.getvalue() == shown


@shows("cli.md", "lead asks: ")
def test_the_end_of_a_run_that_waits(shown, capsys):
    assert teamrunner(*RUN, "--approve-plan") == 3
    printed = re.sub(r"\w+(?= --(yes|no)\n)", "7be1d0c94a52", capsys.readouterr().err)
    assert printed.endswith(shown)


@shows("cli.md", "branch ")
def test_the_end_of_a_run_with_worktrees(shown, server, capsys):
    git(".", "init", "-q")
    commit(Path(), {"search.py": "old\n" * 3})
    files = {"search.py": "new\n" * 11, "tests/test_search.py": "new\n" * 22}

    def answer(request):
        task = re.search(r"<task>\n(.*)", request.prompt)
        if purpose(request) == "plan":
            return json.dumps({"tasks": list(files)})
        if "write" in request.tools and not request.tool_results:
            return Reply(tool_calls=[("write", {"path": task[1], "content": files[task[1]]})])
        return oblige(request)

    server.answer = answer
    assert teamrunner(*RUN, "--worktrees") == 0
    assert shown in capsys.readouterr().err


@shows("cli.md", "to resume: ")
def test_the_end_of_a_run_that_spent_its_budget(shown, server, capsys):
    server.answer = lambda request: Reply(oblige(request), output_tokens=100_000)
    assert teamrunner(*RUN, "--max-cost", "2") == 1
    assert capsys.readouterr().err.endswith(shown)


@shows("cli.md", 'team "')
def test_a_designed_team(shown, server, capsys):
    finder = {"id": "finder", "role": "Finds facts in source code", "tool_names": ["read", "grep"]}
    roster = {
        "team_name": "guides",
        "reasoning": "The facts must be found before they are written up.",
        "agents": [
            finder | {"capabilities": ["reading code", "searching"]},
            {"id": "writer", "role": "Writes documentation"},
        ],
        "dependencies": {"writer": ["finder"]},
    }
    server.answer = [json.dumps(roster), "You do careful work."]
    assert teamrunner("plan", "Write guides", "--model", MODEL, "--workspace", ".") == 0
    assert capsys.readouterr().out == shown


@shows("frameworks.md", "The team did not finish")
def test_the_answer_of_a_team_that_did_not_finish(shown):
    team = AgentTeam("writing")
    team.add_member("writer", TeamRole.WORKER)
    team.add_member("reviewer", TeamRole.REVIEWER)
    runner = TeamRunner(team)
    refusal = Verdict(False, "The oven temperature is missing.")
    runner.bind_session("writer", ScriptedExecutor("..."))
    runner.bind_session("reviewer", ScriptedExecutor(Verdict(True), tasks={"task-2": refusal}))
    tool = runner.as_tool(tasks=["List the ingredients", "Write the baking times"])
    assert anyio.run(tool, "A short guide to sourdough") + "\n" == shown


@shows("testing.md", "ReplayMismatch: ")
def test_a_replay_that_differs(shown):
    def take_stock(count):
        def stock(item: str) -> str:
            """Say how many of an item are in stock."""
            return f"{count} in stock"

        model = ScriptedModel(tool_call("stock", item="bolts"), "Done", lead={"tasks": ["Count"]})
        anyio.run(staffed(model, [stock]).run_until_done, "Count the bolts")

    with record("recordings/stock.json"):
        take_stock(12)
    with pytest.raises(ReplayMismatch) as raised, replay("recordings/stock.json"):
        take_stock(11)
    assert f"ReplayMismatch: {raised.value}\n" == shown.replace("/shop", str(Path.cwd()))


@shows("tracing.md", "POST /guides")
def test_the_tree_of_spans(shown, server):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from teamrunner.integrations.otel import tracing

    async def search() -> str:
        """Search."""
        return "Found"

    async def check(task, workspace):
        return Verdict(True)

    def names(parent, depth):
        for span in sorted(spans.get_finished_spans(), key=lambda span: span.start_time):
            if (span.parent and span.parent.span_id) == parent:
                yield depth, span.name.replace(MODEL.partition("/")[2], "MODEL")
                yield from names(span.context.span_id, depth + 1)

    provider, spans = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    server.answer = [oblige, Reply(tool_calls=[("search", {})]), oblige]
    runner = staffed(MODEL, [search], checks=[check])
    runner.team.add_member("reviewer", TeamRole.REVIEWER)
    runner.bind_session("reviewer", ScriptedExecutor(Verdict(True)))
    with provider.get_tracer("web").start_as_current_span("POST /guides"), tracing(provider):
        anyio.run(runner.run_until_done, "Write a guide")
    drawn = re.findall(r"^(\W*)(.+?)(?:  .*)?$", shown, re.MULTILINE)
    assert list(names(None, 0)) == [(len(branches) // 3, name) for branches, name in drawn]
