"""What a loaded agent can really do, judged by the rules that the gate applies."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teamrunner.agents.files.access import read_access
from teamrunner.agents.files.header import Fields
from teamrunner.core.tool_schema import BUILT_IN
from teamrunner.tools.permissions import Permissions, ToolRules


def judge(tools, permissions, tool, subject=None):
    if tools is not None and tool not in tools:
        return "deny"
    kind = "command" if tool == "bash" else "path"
    rules = ToolRules(permissions or Permissions(), tool)
    return rules.decide([subject] if subject else [], kind, "allow").outcome


def outcome(definition, call):
    return judge(definition.tools, definition.permissions, *call.split(" ", 1))


def usable(definition):
    return " ".join(tool for tool in BUILT_IN if outcome(definition, f"{tool} x") == "allow")


@pytest.mark.parametrize(
    ("header", "tools"),
    [
        ("name: a", "read write edit glob grep bash"),
        ("tools: *", "read write edit glob grep bash"),
        ("tools: ['*']", "read write edit glob grep bash"),
        ("tools: []", ""),
        ("tools:", ""),
        ("tools: Read, LS, MultiEdit,", "read edit glob"),
        ("tools: Read Grep WebFetch", "read grep"),
        ("tools: Read but no Bash", ""),
        ("tools:\n  - Read\n    - Grep", "read grep"),
        ("tools: [search, execute/runInTerminal, edit/createFile]", "write glob grep bash"),
        ("tools: [runTests, execute/getTerminalOutput, read/problems, BashOutput]", ""),
        ("tools: mcp__fs__write, sh/bash", ""),
        ("tools: Read, Bash\ndisallowedTools: Bash", "read"),
        ("name: a\ndisallowedTools: Write, Edit", "read glob grep bash"),
        ("name: a\ndisallowedTools: Write and Bash (*)", "read edit glob grep"),
        ("name: a\ndisallowedTools: '*'", ""),
        ("tools: Read, Write, Bash\npermissionMode: plan", "read"),
        ("tools: Read, Write, Bash\npermissionMode: dontAsk", "read"),
        ("tools: Read, Write, Bash\npermissionMode: acceptEdits", "read write bash"),
        ("name: a\ndisallowedTools: Bash(rm:*)", "read write edit glob grep"),
        ("tools: Read, Write, Bash\ndisallowedTools: [Write(*.pem), Bash(git push *)]", "read"),
        ("hooks: {PreToolUse: [{matcher: Bash, hooks: []}]}\nname: a", "read write edit glob grep"),
        ("hooks: {PreToolUse: [{matcher: Edit|Write}]}\nname: a", "read glob grep bash"),
        ("hooks: {PreToolUse: [{matcher: 'B.*'}]}\nname: a", ""),
        ("hooks: {preToolUse: [{command: ./guard}]}\nname: a", ""),
        ("hooks: {PreToolUse: [oops\nname: a", ""),
        ("hooks: {PostToolUse: [{matcher: Bash}]}\ntools: Read, Bash", "read bash"),
        ("name: a\nreadonly: true", "read glob grep"),
        ("tools: {bash: false}", "read write edit glob grep"),
        ("tools: {edit: false}", "read glob grep bash"),
        ("tools: {write: false}", "read glob grep bash"),
        ("tools: {write: false, edit: true, patch: false}", "read edit glob grep bash"),
        ("tools: {'*': false, read: true}", "read"),
        ("tools: {read: true, '*': false}", ""),
        ("tools: {bash: false}\npermission: allow", "read write edit glob grep"),
        ("permission: deny", ""),
        ("permission: {edit: deny, write: allow}", "read glob grep bash"),
        ("permission: {write: deny}", "read edit glob grep bash"),
        ("permission: {'*': deny, edit: allow}", "write edit"),
        ("permission: {'*': ask, read: allow}", "read"),
        ("permission: {read: allow, '*': deny}", ""),
        ("permission: {grep: {password: deny}}", "read write edit glob bash"),
        (
            "permissions: [{action: shell, resource: '*', effect: deny}]",
            "read write edit glob grep",
        ),
    ],
)
def test_an_agent_gets_the_built_in_tools_that_its_file_means(agent, header, tools):
    assert usable(agent(header)) == tools


@pytest.mark.parametrize(
    ("name", "tools"),
    [("a.md", "edit"), ("a.agent.md", "write edit"), (".github/agents/a.md", "write edit")],
)
def test_edit_includes_writing_only_in_copilots_files(agent, name, tools):
    assert usable(agent("tools: [edit]", name)) == tools


@pytest.mark.parametrize(
    ("name", "tools"),
    [
        (".opencode/agents/plan.md", "read glob grep bash"),
        ("opencode/agent/explore.md", "read glob grep"),
        (".opencode/agents/build.md", "read write edit glob grep bash"),
        (".claude/agents/plan.md", "read write edit glob grep bash"),
    ],
)
def test_a_file_that_amends_one_of_opencodes_agents_keeps_its_limits(agent, name, tools):
    assert usable(agent("description: Thinks", name)) == tools


def test_a_crews_agent_keeps_its_approvals_and_steps_and_the_rest_is_a_warning(load):
    entry = "role: Clerk, tools: [refund, look], tools_requiring_approval: [shop_refund]"
    report = load(f"a: {{{entry}, guardrail: Be kind, verbose: true}}", "agents.yaml")
    (clerk,), (warning,) = report.loaded, report.warnings[1:]
    assert (outcome(clerk, "refund"), outcome(clerk, "look"), clerk.max_steps) == (
        "ask",
        "allow",
        25,
    )
    assert warning.endswith('not honoured here: "guardrail"')


CALLS = {
    "tools: [Bash(ls:*), Bash(git add:*, git diff:*)]": {
        "allow": ["bash ls", "bash ls -l", "bash git diff HEAD", "bash git add x"],
        "deny": ["read x", "bash lsof", "bash git push", "bash ls && rm x", "bash ls $((1))"],
    },
    "tools: Bash, Bash(ls:*)": {"allow": ["bash rm x"]},
    "tools: Bash(ls:*)\npermissions: {allow: [Bash]}": {
        "allow": ["bash ls"],
        "deny": ["bash rm x"],
    },
    "permissions: {allow: [Bash(ls:*)]}": {"allow": ["bash ls"], "ask": ["bash rm x"]},
    "tools: Bash(ls:*)\npermissions: {allow: [Bash(rm:*)]}": {"deny": ["bash rm x"]},
    "tools: Write(docs/**)": {
        "allow": ["write docs/a"],
        "deny": ["write a", "edit docs/a"],
    },
    "tools: Write(docs/**), Edit(src/**)": {"deny": ["write src/a", "edit docs/a"]},
    "tools: Write(//tmp/**), Read(~/**), Bash()": {"deny": ["write tmp/a", "read a", "bash ls"]},
    "permissions: {deny: 'Bash(rm:*), Read(./.env), Edit(*.{pem,key}), Read(~/app/keys/**)'}": {
        "allow": ["bash ls", "read a"],
        "deny": ["bash rm x", "read .env", "write a/b.key", "read keys/a"],
    },
    "permissions: {ask: [Bash(git push:*)], deny: [Bash(sudo:*)]}": {
        "allow": ["bash ls"],
        "ask": ["bash git push"],
        "deny": ["bash sudo ls"],
    },
    "permission: {bash: {'*': ask, 'git *': allow, 'git push*': deny}}": {
        "allow": ["bash git log"],
        "ask": ["bash ls"],
        "deny": ["bash git push"],
    },
    "permission: {bash: {'git *': allow, '*': deny}}": {"deny": ["bash git log"]},
    "permission: {bash: {'*': deny, 'git *': allow}}": {"allow": ["bash git"], "deny": ["bash ls"]},
    "permission: {bash: {'*': deny, 'git *': ask}}": {"ask": ["bash git"], "deny": ["bash ls"]},
    "permission: {bash: {'git *': allow, 'npm run db:*': deny, 'r? *': deny}}": {
        "allow": ["bash ls"],
        "deny": ["bash npm run db:drop", "bash rm x"],
    },
    "permission: {edit: {'*': ask, 'docs/*.md': allow, notes.txt: allow, '/tmp/*': allow}}": {
        "allow": ["write docs/a.md", "edit docs/a/b.md", "edit notes.txt"],
        "ask": ["write a.md", "write src/notes.txt", "write tmp/a"],
    },
    "permission: {read: {'src/*.key': deny, 'se*/id': deny, '/home/me/app/private/*': deny}}": {
        "allow": ["read a.key"],
        "deny": ["read src/a/b.key", "read secret/a/id", "read private/a"],
    },
    "permission: {edit: {'*': ask, '**/*.md': allow}}": {
        "allow": ["edit a/b.md"],
        "ask": ["edit b.md"],
    },
    "permission: {edit: {'*': deny, '*.md': allow, notes: allow, 'docs/*': allow}}": {
        "allow": ["write a.md", "write notes", "write docs/a/b.py"],
        "deny": ["write a.md/run.py", "edit notes/run.py"],
    },
    "name: a\nhooks: {PreToolUse: [{matcher: mcp__db__query}]}": {
        "allow": ["bash ls", "other"],
        "ask": ["query"],
    },
    "tools: mcp__git__git_log": {"allow": ["git_log", "mcp__git__git_log"], "deny": ["git_add"]},
    "tools: [github/get_issue, web/fetch]": {"allow": ["get_issue"], "deny": ["fetch"]},
    "tools: mcp__git__*, WebFetch(domain:example.com)": {"deny": ["git_log", "WebFetch"]},
    "name: a\ndisallowedTools: mcp__git__git_add": {"allow": ["git_log"], "deny": ["git_add"]},
    "name: a\ndisallowedTools: mcp__git": {"allow": ["read a"], "deny": ["git_add"]},
    "tools: mcp__git__log, mcp__db__query\ndisallowedTools: mcp__git__*": {
        "allow": ["query"],
        "deny": ["log", "mcp__git__log"],
    },
    "tools: {github_delete_repo: false}": {"allow": ["get_repo"], "deny": ["delete_repo"]},
    "tools: {'db_*': false, lookup: true}": {"allow": ["lookup", "bash ls"], "deny": ["query"]},
    "permission: {'*': deny, lookup: allow, send: ask}": {
        "allow": ["lookup"],
        "ask": ["send"],
        "deny": ["other"],
    },
    "permission: {send: {'*': allow, 'boss*': deny}}": {"deny": ["send"]},
}


@pytest.mark.parametrize(("header", "expected"), CALLS.items(), ids=list(CALLS))
def test_patterns_and_other_tools_keep_their_meaning(agent, header, expected):
    definition = agent(header)
    wanted = {call: result for result, calls in expected.items() for call in calls}
    assert {call: outcome(definition, call) for call in wanted} == wanted


@pytest.mark.parametrize(
    ("header", "warning"),
    [
        ("tools: Read, WebFetch", 'supply a tool of that name: "WebFetch"'),
        ("tools:", "tools is empty"),
        ("disallowedTools: Wirte", 'limits no built-in tool by "Wirte"'),
        ("tools: {'db_*': false}", 'which tools "db_*" covers cannot be told'),
        ("permission: {bash: {ls: allow, '*': ask}}", 'before its last "*" have no effect'),
        ("permission: {read: {'*.env*': deny, .env.example: allow}}", "cannot be an exception"),
        ("disallowedTools: Bash(rm:*)", "removes all of bash"),
        ("permissionMode: bypassPermissions", "is not honoured"),
        ("skills: [api]\nmemory: user\nisolation: worktree", '"skills", "memory", "isolation"'),
        ("handoffs: [{agent: b}]\ninfer: false", 'not honoured here: "handoffs", "infer"'),
        ("color: red\nbackground: false\nskills: []\ntop_p: 0.1", 'not honoured here: "top_p"'),
    ],
)
def test_what_does_not_carry_over_is_a_warning(load, header, warning):
    (given,) = load(f"---\nname: a\n{header}\n---\nDo it.").warnings
    assert warning in given


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=4).map("".join)


def last_match(rules, subject):
    result = "allow"
    for pattern, effect in rules.items():
        if re.fullmatch(pattern.replace(".", r"\.").replace("?", ".").replace("*", ".*"), subject):
            result = effect
    return result


@given(
    rules=st.dictionaries(
        st.just("*") | texts("a", "b", "a/", "b/", "*", "*/", "?").map(lambda text: text + ".x"),
        st.sampled_from(["allow", "ask", "deny"]),
        max_size=5,
    ),
    paths=st.lists(texts("a", "b", "a/", "b/", "a.x/").map(lambda text: text + "a.x"), min_size=20),
)
@pytest.mark.slow
def test_no_call_is_judged_more_leniently_than_opencode_would(rules, paths):
    header = Fields({"permission": {"edit": rules}})
    translated = read_access(header, Path("agent.md"), [], copilot=False).result()
    for path in paths:
        strictness = ["allow", "ask", "deny"].index
        ours = judge(*translated, "write", path)
        assert strictness(ours) >= strictness(last_match(rules, path)), path


@pytest.mark.parametrize(
    ("header", "warnings"),
    [
        ("name: reviewer", 1),
        ("name: lead\ntools: Read, Bash", 1),
        ("name: reviewer\ntools: Read", 0),
        ("name: reviewer\ndisallowedTools: Write, Edit, Bash", 0),
        ("name: worker", 0),
    ],
)
def test_a_file_that_lets_the_lead_or_reviewer_change_files_is_a_warning(load, header, warnings):
    given = load(f"---\n{header}\n---\nDo it.").warnings
    assert ["which only reads" in each for each in given] == [True] * warnings
