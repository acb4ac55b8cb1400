"""Every Python and shell block of the manual runs, and every example."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from teamrunner.cli.flags import EXAMPLE_MODEL as MODEL
from tests.support.docs_runner import run_python, run_script
from tests.support.docs_shell import PROGRAMS, run_shell, teamrunner
from tests.support.manual import PAGES, ROOT, blocks, name_of, to_run
from tests.support.model_server import Reply
from tests.support.obliging_model import oblige
from tests.support.repositories import commit, git, make_repository, put

pytestmark = pytest.mark.slow

# What needs a server or a framework runs beside the other tests that have one.
ELSEWHERE = {
    "docs/temporal.md": "integrations/temporal/test_command.py::test_the_manuals_example_runs",
    **{
        f"examples/frameworks/{framework}_{direction}.py": (
            "integrations/frameworks/test_examples.py::test_it_runs_in_twenty_lines"
        )
        for framework in ("langgraph", "openai_agents", "pydantic_ai")
        for direction in ("as_member", "calls_team")
    },
}
# These are the parts of one program, and the project that `fix_failing_tests.py` mends.
PARTS = ("examples/service/", "examples/fix_failing_tests_project/")
EXAMPLES = [
    file
    for file in sorted(ROOT.glob("examples/**/*.py"))
    if name_of(file) not in ELSEWHERE and not name_of(file).startswith(PARTS)
]
# The failures that these set out to show.
MEANT = {
    "docs/assurance.md": ["Tomorrow's sales are not known yet.", "blocked"],
    "docs/durability.md": ["budget"],
    "docs/verification.md": ["plan_refused"],
    "examples/stream_events.py": ["ConnectionError: the source is busy"],
}
PROJECT = {
    "goal.txt": "Describe this project.\n",
    ".claude/agents/scribe.md": "---\nname: scribe\ndescription: Writes\n---\nYou write.\n",
    "tests/test_it.py": "import os\n\n\ndef test_it():\n    assert os.path.exists('done.txt')\n",
    "conftest.py": "",
    "pyproject.toml": "[tool.pytest.ini_options]\naddopts = '--disable-plugin-autoload'\n",
}


def pages_with(language):
    return [page for page in PAGES if to_run(page, language)]


def prepare_for(page):
    """Make what the page's commands take for granted."""
    match page.name:
        case "benchmarks.md":
            cases = Path("benchmarks", "first_goals.jsonl")
            case = (ROOT / cases).read_text("utf-8").partition("\n")[0]
            put(Path(), dict.fromkeys((str(cases), "quality/humaneval-report.jsonl"), case))
        case "cli.md":
            git(".", "init", "-q")
            commit(Path(), PROJECT)
            assert teamrunner("run", "Go", "--model", MODEL, "--run-id", "3f9c2a71be04") == 0
        case "quick-start.md":
            git(".", "init", "-q")
            commit(Path(), PROJECT)
        case "page.md":
            assert teamrunner("run", "Go", "--model", MODEL, "--run-id", "3f9c2a71be04") == 0
        case "journal-format.md":
            words = ("--model", MODEL, "--run-id", "job-42", "--store", "runs.db")
            assert teamrunner("run", "Go", *words) == 0
        case "mcp-server.md":
            put(Path(), {"team.yaml": json.dumps({"model": MODEL, "members": [{"id": "w"}]})})
        case "services.md":
            shutil.copytree(ROOT / "examples" / "service", "examples/service")
        case "worktrees.md":
            make_repository(Path("my-project"), PROJECT)


def do_the_work(request):
    if "write" in request.tools and not request.tool_results:
        return Reply(tool_calls=[("write", {"path": "done.txt", "content": "done\n"})])
    return oblige(request)


@pytest.mark.parametrize(
    "page", [page for page in pages_with("python") if name_of(page) not in ELSEWHERE], ids=name_of
)
def test_its_python_runs(page, server, mishaps):
    run_python(page)
    assert mishaps == MEANT.get(name_of(page), [])


@pytest.mark.parametrize("page", pages_with("sh"), ids=name_of)
def test_its_shell_runs(page, server, tmp_path, require, monkeypatch, request):
    words = {word for block in to_run(page, "sh") for word in re.findall(r"\w+", block.text)}
    for program in words.intersection(PROGRAMS):
        require(shutil.which(program), program)
    # For the checks, which are this environment's ruff and pytest.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    if page.name == "services.md":
        monkeypatch.setenv("DATABASE_URL", request.getfixturevalue("postgres_dsn"))
    prepare_for(page)
    server.answer = do_the_work
    run_shell(page, server, tmp_path / "shell")


@pytest.mark.parametrize("example", EXAMPLES, ids=name_of)
def test_the_example_runs(example, server, mishaps):
    run_script(example)
    assert mishaps == MEANT.get(name_of(example), [])


def test_a_run_that_fails_quietly_is_noticed(server, mishaps):
    (page := Path("page.md").absolute()).write_text(
        "```python\nfrom tests.support.teams import runner_of\n"
        "async def worker(prompt):\n    return misspelt\n"
        "await runner_of(worker).run_until_done('Go', tasks=['A'])\n```\n"
    )
    run_python(page)
    assert set(mishaps) == {"NameError: name 'misspelt' is not defined", "max_rounds"}


def test_the_manual_names_the_commands_example_model_in_few_places():
    naming = [page for page in PAGES if MODEL in page.read_text(encoding="utf-8")]
    assert sorted(map(name_of, naming)) == ["README.md", "docs/models.md", "docs/quick-start.md"]


def test_what_runs_elsewhere_has_its_test():
    for name, test in ELSEWHERE.items():
        file, function = test.split("::")
        assert (ROOT / name).exists()
        assert f"def {function}(" in (ROOT / "tests" / file).read_text(encoding="utf-8")


def test_a_page_tells_its_reader_of_a_block_that_is_not_tried():
    for page in PAGES:
        if not all(block.tried for block in blocks(page)):
            assert "not been tried" in page.read_text(encoding="utf-8"), page


def test_a_failure_in_python_names_its_line(server):
    (page := Path("page.md").absolute()).write_text(
        "```python\nx = 1\n```\n"
        "<!-- not tried -->\n```python\nraise SystemExit(3)\n```\n"
        "- Listed:\n  ```python\n  import anyio\n  await anyio.sleep(0)\n  1 / (x - 1)\n  ```\n"
    )
    with pytest.raises(ZeroDivisionError) as raised:
        run_python(page)
    assert (raised.traceback[-1].path, raised.traceback[-1].lineno + 1) == (page, 12)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("teamrunner runs --no-such-flag", "--no-such-flag"),
        ("teamrunner runs --json | grep done", "failed at line 3"),
        ("make", "command not found"),
        ("pip install '.[no-such-extra]'", "no extra"),
        ("pip install no-such-package", "no package"),
        ("python -m scripts.surface --no-such-flag", "unrecognized arguments"),
    ],
)
def test_a_wrong_shell_line_fails(line, complaint, server, tmp_path, capfd):
    (page := tmp_path / "page.md").write_text(f"```sh\necho first\n{line}\necho last\n```\n")
    with pytest.raises((AssertionError, SystemExit)) as raised:
        run_shell(page, server, tmp_path / "shell")
    printed = capfd.readouterr()
    assert printed.out == "first\n"
    assert complaint in printed.err + str(raised.value)
