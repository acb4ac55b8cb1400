import os

import pytest

from teamrunner.tools.builtin import search
from teamrunner.tools.tool import ToolError
from teamrunner.workspace.process import run_process

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"pattern": "*.py"}, "a.py src/b.py src/ui/c.py"),
        ({"pattern": "**/*.py"}, "a.py src/b.py src/ui/c.py"),
        ({"pattern": "./*.py"}, "a.py"),
        ({"pattern": "src/*.py"}, "src/b.py"),
        ({"pattern": "src/**/*.{ts,tsx}"}, "src/ui/d.ts src/ui/e.tsx"),
        ({"pattern": "ui/*.py", "path": "src"}, "src/ui/c.py"),
        ({"pattern": "src/*.py", "path": "src"}, "src/b.py"),
        ({"pattern": "!*.py"}, ".hidden src/ui/d.ts src/ui/e.tsx"),
        ({"pattern": "src/*"}, "src/b.py"),
        ({"pattern": "src/ui/"}, "src/ui/c.py src/ui/d.ts src/ui/e.tsx"),
        ({"pattern": "*.rs"}, "No files match."),
    ],
)
async def test_glob_lists_matching_files(call, put, arguments, expected):
    for name in ["a.py", ".hidden", "src/b.py", "src/ui/c.py", "src/ui/d.ts", "src/ui/e.tsx"]:
        put(name)
    assert (await call("glob", **arguments)).split() == expected.split()


@pytest.mark.parametrize(
    "rules",
    [
        "# only a comment\n",
        "\ufeff*.log\r\nbuild/\r\n",
        "/a.py\nsrc/*.py\n**/deep \n",
        "*.log\n!src/a.log\nbuild\n!build/a.py",
        "*\n!*/\n!*.py\n",
        "build/*\n!build/deep\n",
        "build/**\n!build/a.py\n",
        "*.log\n!src\n",
        "[z-a]\n!\nbad\\\n[\n*.log\n",
        "[!a-].p?\n[[:alpha:]].lo[f-h]\nsrc/**/a.py\n",
        "src/*/\nbuild/**/\n",
        "*.log\n!/**\n",
        "*a" * 30 + "b\n",
    ],
)
async def test_ignored_files_are_those_that_git_ignores(call, root, put, rules):
    for folder in ["", "src/", "src/deep/", "src/build/", "build/", "build/deep/"]:
        for name in ["a.py", "a.log", "keep.log", "a" * 60]:
            put(folder + name)
    put(".gitignore", rules)
    put("src/.gitignore", "!keep.log\n/deep/a.py\n")
    without_repository = await call("glob", pattern="*")
    command = "git init -q; git ls-files --others --exclude-per-directory=.gitignore"
    expected = (await run_process(["sh", "-c", command], cwd=root)).stdout
    assert sorted(without_repository.split()) == sorted(expected.split())
    assert await call("glob", pattern="*") == without_repository


@pytest.mark.slow
async def test_a_long_gitignore_is_obeyed_up_to_its_limit(call, put):
    put("a.4999")
    put("a.5000")
    put(".gitignore", "".join(f"*.{n}\ngenerated/{n}/*.js\n" for n in range(5_000)))
    assert await call("glob", pattern="a.*") == "a.5000"
    put(".gitignore", "a\n" * 10_001)
    with pytest.raises(ToolError, match="over 10,000 lines"):
        await call("glob", pattern="*")


async def test_the_rules_of_a_repository_above_the_workspace_hold(call, put):
    put("../.git/info/exclude", "*.tmp")
    put("../.gitignore", "workspace/src/*.log")
    for name in ["src/a.py", "src/a.log", "src/a.tmp"]:
        put(name)
    assert await call("glob", pattern="*", path="src") == "src/a.py"


async def test_an_ignored_folder_is_searched_when_it_is_named(call, put):
    put(".gitignore", "vendor/")
    put("vendor/lib/a.js", "needle")
    assert await call("grep", pattern="needle") == "No lines match."
    assert await call("grep", pattern="needle", path="vendor") == "vendor/lib/a.js:1:needle"


async def test_grep_shows_each_matching_line_once_as_read_numbers_it(call, put):
    put("a.py", "\ufeffdef a():\r\n\r\n  a(a)\r\nDEF é():")
    put("b.txt", b"def caf\xe9():\n")
    assert await call("grep", pattern="^def .*:$", ignore_case="True", glob="*.py") == (
        "a.py:1:def a():\na.py:4:DEF é():"
    )
    assert await call("grep", pattern=r"\s+a\(a", path="a.py") == "a.py:3:  a(a)"
    assert await call("grep", pattern="^$") == "a.py:2:"
    assert await call("grep", pattern="caf") == "b.txt:1:def caf\ufffd():"


async def test_searches_pass_over_binaries_links_fifos_and_what_is_not_readable(call, root, put):
    for name in ["shown", "secret/key", "../outside/a", ".git/config"]:
        put(name, "needle")
    put("binary", b"needle\0")
    (root / "folder").symlink_to("../outside")
    (root / "file").symlink_to("secret/key")
    os.mkfifo(root / ".gitignore")
    options = {"readable": lambda path: path != "secret/key"}
    assert await call("grep", pattern="needle", **options) == "shown:1:needle"
    assert await call("grep", pattern="needle", path="file", **options) == "No lines match."
    assert await call("glob", pattern="*", **options) == "binary\nshown"


async def test_long_results_are_cut_with_a_way_to_see_more(call, put):
    put("a", "x" * 5_000 + "needle" + "y" * 5_000 + "\n" + "needle\n" * 300)
    os.truncate(put("0-huge"), 10_000_001)
    lines = (await call("grep", pattern="needle")).split("\n")
    assert lines[0] == f"a:1:[...]{'x' * 100}needle{'y' * 194}[...]"
    assert lines[199:] == [
        "a:200:needle",
        "[more lines match; narrow the pattern, the path or the glob to see them]",
        '[not searched, being unreadable or over 10,000,000 bytes: "0-huge"]',
    ]
    for n in range(500):
        put(f"many/{n}")
    assert (await call("glob", pattern="*")).split("\n")[500].startswith("[more files match")


async def test_patterns_that_make_other_engines_backtrack_finish(call, put):
    put("a" * 200, "a" * 100_000 + "!")
    assert await call("grep", pattern="^(a+)+$") == "No lines match."
    assert await call("glob", pattern="*a" * 40 + "b") == "No files match."


async def test_odd_file_names_stay_on_one_line(call, put):
    put("a\nb", "needle")
    put("c\udcff", "needle")
    put(".gitignore", "*.log")
    assert await call("grep", pattern="needle") == '"a\\nb":1:needle\nc?:1:needle'


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("grep", {"pattern": "f("}, r"missing \): f\("),
        ("grep", {"pattern": "(?<=a)b"}, "Lookarounds"),
        ("grep", {"pattern": "((a{999}){999}){999}"}, "not a valid regular expression"),
        ("grep", {"pattern": "a" * 2_001}, "the limit is 2,000"),
        ("grep", {"pattern": "a", "path": "no"}, 'no file or folder "no"'),
        ("glob", {"pattern": "{a,b}" * 30}, "not a valid glob"),
        ("glob", {"pattern": "{1..999999999}"}, "not a valid glob"),
        ("glob", {"pattern": "../*"}, "only the workspace"),
    ],
)
async def test_a_bad_search_gets_its_cause_and_prints_nothing(
    call, capfd, name, arguments, message
):
    with pytest.raises(ToolError, match=message):
        await call(name, **arguments)
    assert capfd.readouterr() == ("", "")


async def test_a_search_gives_up_at_its_time_limit(call, put, monkeypatch):
    put("a")
    monkeypatch.setattr(search, "MAX_SECONDS", -1)
    with pytest.raises(ToolError, match="narrow the path"):
        await call("grep", pattern="a")


async def test_a_named_file_that_is_not_text_is_not_said_to_lack_a_match(put, call):
    put("notes.txt", "needle".encode("utf-16"))
    with pytest.raises(ToolError, match="not UTF-8 text"):
        await call("grep", pattern="needle", path="notes.txt")
