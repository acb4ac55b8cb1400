"""The tools here are stand-ins that run and touch nothing."""

import dataclasses
import json
import re

import pytest

from teamrunner.core.errors import TeamConfigError
from teamrunner.tools.permissions import Gate, Permissions
from teamrunner.tools.tool import GuardedTool, Tool, ToolError
from teamrunner.tools.toolbox import Toolbox

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def stand_in(name, default="allow", subject=lambda arguments: arguments["on"]):
    kind = "command" if name == "bash" else "path"
    return GuardedTool(name, "", {}, lambda on: "ran", subject=subject, kind=kind, default=default)


async def reply(gate, tool, *on):
    return (await Toolbox([tool], gate).run(tool.name, json.dumps({"on": on}))).text


async def outcome(name, *on, default="allow", definition=None, **rules):
    text = await reply(Gate(Permissions(**rules), definition), stand_in(name, default), *on)
    if text == "ran":
        return "allow"
    assert text.startswith("Refused"), text
    return "ask" if "no approver" in text else "deny"


COMPOUND = [
    "git status && other",
    "git status || other",
    "git status; other",
    "git status & other",
    "git status | other",
    "git status\nother",
    "git status $(other)",
    'git status "$(other)"',
    "git status `other`",
    "git status <(other)",
    "git status <<< $(other)",
    "(git status; other)",
    "if git status; then other; fi",
    "git status <<'E' && other\ntext\nE",
]


@pytest.mark.parametrize("line", COMPOUND)
async def test_each_part_of_a_command_must_pass(line):
    assert await outcome("bash", line, allow=["bash(git status*)"]) == "ask"
    assert await outcome("bash", line, allow=["bash(git status*)", "bash(other)"]) == "allow"
    assert await outcome("bash", line, allow=["bash"], deny=["bash(other)"]) == "deny"


@pytest.mark.parametrize(
    ("rule", "line", "expected"),
    [
        ("bash(git status*)", "git  status 2>&1 >/dev/null", "allow"),
        ("bash(git status*)", "git status 'a && b' $HOME", "allow"),
        ("bash(git status*)", "$(other)", "ask"),
        ("bash(git status*)", "git status > file", "ask"),
        ("bash(git status*)", "PAGER=other git status", "ask"),
        ("bash(git status*)", "PATH=.; git status", "ask"),
        ("bash(git status*)", "./git status", "ask"),
        ("bash(git status*)", "git status $((x))", "ask"),
        (" Bash( ls:* ) ", "ls", "allow"),
        ("bash(ls *)", "lsof", "ask"),
        ("bash(ls*)", "ls=1 other", "ask"),
        ("bash(ls*)", "ls/other", "ask"),
        ("bash(ls*)", "ls$X", "ask"),
        ("bash(./scripts/*)", "./scripts/test -v a/b", "allow"),
        ("bash(./scripts/*)", "./scripts/../other", "ask"),
        ("bash(CI=* pytest*)", "CI=1 pytest -q", "allow"),
        ("bash(CI=* pytest*)", "CI=1 other pytest", "ask"),
        ("bash(CI=* pytest*)", "CI='1 pytest' other", "ask"),
        ("bash(pytest t[1]?)", "pytest 't[1]?'", "allow"),
        ("bash(git commit -m 'a b')", "git commit -m 'a b'", "allow"),
        ("bash(git commit -m 'a b'*)", 'git commit -m "a b" -q', "allow"),
        ("bash(*)", "other $((x))", "allow"),
    ],
)
async def test_an_allow_pattern_covers_what_it_names_and_no_more(rule, line, expected):
    assert await outcome("bash", line, allow=[rule], default="ask") == expected


async def test_a_redirection_is_allowed_by_a_rule_of_its_own():
    allow = ["bash(ls)", "bash(> out/*)"]
    assert await outcome("bash", "ls >out/a", allow=allow) == "allow"
    assert await outcome("bash", "ls >out/../a", allow=allow) == "ask"
    assert await outcome("bash", "ls >out/$X", allow=allow) == "ask"


@pytest.mark.parametrize(
    "line",
    [
        "git 'push'",
        "g\\it push",
        "A=1 git push",
        "/usr/bin/git push",
        "env A=1 timeout 5 git push",
        "bash -c 'git push'",
        "echo x | sh",
        "eval x",
        "git $X",
        "$X push",
        "git pus?",
        "git {push,x}",
        "git >log push",
        "git pu\\\nsh",
    ],
)
async def test_a_deny_pattern_holds_for_other_spellings(line):
    assert await outcome("bash", line, deny=["bash(git push*)"]) == "deny"


@pytest.mark.parametrize("line", ["git log $X", "echo git push", "ls *.py > f", "bash test.sh", ""])
async def test_a_deny_pattern_leaves_other_commands_alone(line):
    assert await outcome("bash", line, deny=["bash(git push*)"]) == "allow"


async def test_a_deny_pattern_may_name_a_whole_line():
    assert await outcome("bash", "cat a |  wc", deny=["bash(cat * | wc)"]) == "deny"
    assert await outcome("bash", "cat a", deny=["bash(cat * | wc)"]) == "allow"


async def test_deny_beats_ask_and_ask_beats_allow():
    rules = {"allow": ["bash(git *)"], "ask": ["bash(git p*)"], "deny": ["bash(git push*)"]}
    outcomes = [await outcome("bash", f"git {x}", **rules) for x in ("log", "pull", "push")]
    assert outcomes == ["allow", "ask", "deny"]


async def test_a_tool_that_no_rule_names_keeps_its_default():
    assert await outcome("write", "a", allow=["bash(ls)", "read"]) == "allow"
    assert await outcome("bash", "ls", allow=["read"], default="ask") == "ask"
    assert await outcome("bash", "a $((1))", deny=["read(x)"]) == "allow"


@pytest.mark.parametrize(
    ("pattern", "path", "matches"),
    [
        ("docs/**", "docs/a/b.md", True),
        ("docs/**", "docs2/a", False),
        ("docs/**", "src/docs/a", False),
        ("docs/", "docs/a", True),
        ("*.{pem,key}", "a/b.key", True),
        ("./docs/*.md", "docs/a.md", True),
        ("docs/*.md", "docs/a/b.md", False),
        ("src/**/*.py", "src/a.py", True),
        (".log", "app/.log", True),
        ("/.log", "app/.log", False),
        ("*.pem", "a/b\n.pem", True),
        ("app/[id]/*", "app/[id]/page.tsx", True),
    ],
)
async def test_a_path_pattern_matches_like_a_line_of_gitignore(pattern, path, matches):
    rule = [f"read({pattern})"]
    assert await outcome("read", path, allow=rule) == ("allow" if matches else "ask")
    assert await outcome("read", path, deny=rule) == ("deny" if matches else "allow")


async def test_every_spelling_of_a_path_must_pass():
    assert await outcome("write", "docs/link", "src/a", allow=["write(docs/**)"]) == "ask"
    assert await outcome("read", "link", "secret/a", deny=["read(secret/**)"]) == "deny"
    assert await outcome("read", "SECRET/a", deny=["read(secret/**)"]) == "deny"


async def test_another_file_tool_is_no_way_around_a_path_rule():
    assert await outcome("edit", "tests/a", deny=["write(tests/**)"]) == "deny"
    assert await outcome("write", "src/a", allow=["edit(docs/**)"]) == "ask"
    assert await outcome("edit", "secret/a", deny=["read(secret/**)"]) == "deny"
    assert await outcome("edit", "a", deny=["write"]) == "allow"


def test_searches_show_only_what_may_be_read_unasked():
    operator = Permissions(deny=["read(secret/**)", "grep(*.log)"], ask=["read(.env)"])
    gate = Gate(operator, Permissions(deny=["read(mine)"]))
    assert list(filter(gate.readable, ["a.py", "secret/a", ".env", "x.log", "mine"])) == ["a.py"]


@pytest.mark.parametrize("line", [*COMPOUND, "other", "git status > x", "git status $((1))"])
async def test_only_denies_every_other_command_whatever_is_allowed_or_asked_about(line):
    for rules in ({}, {"allow": ["bash"]}, {"ask": ["bash"]}):
        assert await outcome("bash", line, only=["bash(git status*)"], **rules) == "deny"


async def test_only_grants_nothing_and_leaves_other_tools_alone():
    only = ["bash(ls *)", "write(docs/**)"]
    assert await outcome("bash", "ls -l", only=only) == "allow"
    assert await outcome("bash", "ls -l", only=only, default="ask") == "ask"
    assert await outcome("bash", "ls -l", only=only, deny=["bash(ls -l)"]) == "deny"
    assert await outcome("edit", "docs/a", only=only) == "allow"
    assert await outcome("edit", "docs/link", "src/a", only=only) == "deny"
    assert await outcome("read", "src/a", only=only) == "allow"


def test_searches_show_only_what_read_is_kept_to():
    gate = Gate(Permissions(only=["read(src/**)"]))
    assert list(filter(gate.readable, ["src/a", "b"])) == ["src/a"]


@pytest.mark.parametrize("rule", ["read", "bash(*)", "send_*"])
def test_only_refuses_a_rule_that_would_limit_nothing(rule):
    with pytest.raises(TeamConfigError, match="to take other tools away, deny them"):
        Permissions(only=[rule])


async def test_a_definition_only_narrows():
    wide, narrow = Permissions(allow=["*"]), Permissions(allow=["bash(ls)"], deny=["read"])
    assert await outcome("bash", "ls", definition=wide, default="ask") == "ask"
    assert await outcome("bash", "ls", definition=wide, deny=["bash"]) == "deny"
    assert await outcome("bash", "ls", definition=narrow, allow=["*"], default="ask") == "allow"
    assert await outcome("bash", "other", definition=narrow, allow=["*"]) == "ask"
    assert await outcome("read", "a", definition=narrow, allow=["*"]) == "deny"


@pytest.mark.parametrize(
    ("name", "on"), [("bash", "CI=1 pytest 'a b' $X"), ("write", "a/b c"), ("bash", "a $((1))")]
)
async def test_the_rule_that_a_refusal_offers_allows_the_call(name, on):
    refusal = await reply(Gate(), stand_in(name, "ask"), on)
    offered = re.search(r"add the rule '(.*)' to", refusal)[1]
    assert await outcome(name, on, allow=[offered], default="ask") == "allow"


async def test_a_subject_that_cannot_be_told_fails_closed():
    def outside(arguments):
        raise ToolError("outside the workspace")

    assert await reply(Gate(), stand_in("read", subject=outside)) == "outside the workspace"
    own = Tool("bash", "", {}, lambda on: "ran")
    for rules in ({"deny": ["bash(rm *)"]}, {"allow": ["bash(ls)"]}):
        assert (await reply(Gate(Permissions(**rules)), own, "ls")).startswith("Refused")


def test_a_command_can_be_judged_without_asking():
    gate = Gate(Permissions(allow=["bash(pytest*)"]))
    assert gate.allows_command("pytest -q", default="ask")
    assert not gate.allows_command("pytest -q; other", default="allow")
    assert [Gate().allows_command("ls", default=x) for x in ("allow", "ask")] == [True, False]


def test_only_a_tool_with_no_possible_call_is_hidden():
    gate = Gate(Permissions(deny=["BASH(*)", "write(a)", "Search"]), Permissions(deny=["Grep"]))
    assert list(filter(gate.denies_all, ["bash", "write", "grep", "search"])) == ["bash", "grep"]


def test_permissions_are_frozen_values():
    permissions = Permissions(allow=["read"])
    assert {permissions} == {Permissions(allow=("read",))}
    assert repr(permissions) == "Permissions(allow=('read',), ask=(), deny=(), only=())"
    with pytest.raises(dataclasses.FrozenInstanceError):
        permissions.allow = ()


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("bash", "must be a list"),
        (None, "must be a list"),
        ([3], "must be text"),
        ([" "], "is empty"),
        (["bash(ls"], "cannot be read"),
        (["read, grep"], "one rule to a string"),
        (["bash(ls), bash(cat *)"], "one rule to a string"),
        (["bash()"], "empty pattern"),
        (["bsh(ls)"], 'did you mean "bash"'),
        (["read(a\\b)"], "backslash"),
        (["read(" + "{a,b}" * 7 + ")"], "more than 100 choices"),
    ],
)
def test_a_rule_that_would_not_do_what_it_says_is_refused(rules, cause):
    with pytest.raises(TeamConfigError, match=cause):
        Permissions(deny=rules)


@pytest.mark.parametrize(
    ("rule", "asks"), [("*", False), ("Bash(ls)", False), ("read(bash.md)", True)]
)
def test_with_no_sandbox_commands_can_run_unasked_only_by_a_rule_that_names_bash(rule, asks):
    gate = Gate(Permissions(allow=[rule]))
    assert gate.asks_all("bash", default="ask") == asks
    assert not gate.asks_all("bash", default="allow")
