"""What an agent can see of a folder's secrets, and what it can write. All of them are made up."""

import json
import os
import re
import subprocess
import sys

import pytest

from teamrunner import CommandCheck, CommandExecutor, GitWorktrees, Permissions, TeamRunner
from teamrunner.workspace import sandbox as sandbox_module
from teamrunner.workspace import secrets
from tests.support.agent_runs import agent_for, run_tasks, runner_for, session_for
from tests.support.model_calls import KEY
from tests.support.model_server import ModelServer
from tests.support.tool_scripts import bash, edit, fill, grep, read, script, work, write

pytestmark = pytest.mark.anyio

PASSWORD = "plum-tree-41"
ENV = f"DB_PASSWORD={PASSWORD}\nREGION=far-north\n"
FILES = {
    ".env": ENV,
    "api/deep/.env.local": ENV,
    "deploy/id_ed25519": "a far-north\n",
    "tls/server.pem": "-----BEGIN PRIVATE KEY-----\nfar-north\n",
    ".aws/credentials": "# far-north\n",
    ".npmrc": f"//example.test/:_authToken={PASSWORD}\n# far-north\n",
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def sandboxed(require):
    require(await sandbox_module.find_sandbox(), "bubblewrap")


def git(folder, script):
    identity = "git -c user.name=Test -c user.email=test@example.invalid"
    subprocess.run(["sh", "-ec", script.replace("GIT", identity)], cwd=folder, check=True)


def unnumbered(shown):
    return re.sub(r"(?m)^\d+\t", "", shown) + "\n"


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
async def test_no_file_tool_reaches_a_secret_file_or_a_link_to_it(tmp_path, name):
    fill(tmp_path, FILES)
    (tmp_path / "link").symlink_to(name)
    calls = [read(name), read("link"), grep("far", name), write(name, ""), edit("link", "far", "x")]
    *refusals, found, listed = await work(tmp_path, *calls, grep("far"), ("glob", {"pattern": "*"}))
    assert all(f"read({name})" in refusal for refusal in refusals)
    assert (found, listed) == ("No lines match.", "No files match.")
    assert (tmp_path / name).read_text() == FILES[name]


async def test_a_run_sends_and_records_nothing_of_an_env_file(tmp_path):
    fill(tmp_path, {".env": ENV, ".gitignore": ".env\n", "app.log": f"login with {PASSWORD}\n"})
    with ModelServer(
        script(results := [], read(".env"), grep("=", ".env"), grep("login"))
    ) as server:
        _, events = await run_tasks(runner_for(agent_for(server), tmp_path))
    seen = repr([request.body for request in server.requests] + [e.to_json() for e in events])
    assert (PASSWORD in seen, "far-north" in seen) == (False, False)
    assert results[-1] == "app.log:1:login with [redacted]"


async def test_examples_certificates_and_plain_settings_stay_in_view(tmp_path, sandboxed):
    files = {
        ".env.example": "far-north\n",
        ".env/lib/site.py": "far-north\n",
        "ca.pem": "-----BEGIN CERTIFICATE-----\nfar-north\n",
        ".npmrc": "save-prefix=far-north\n",
    }
    fill(tmp_path, files)
    results = await work(tmp_path, *map(read, files), grep("far"), bash("grep -r far ."))
    assert [result.count("far-north") for result in results] == [1, 1, 1, 1, 4, 4]


async def test_an_agent_can_make_a_new_env_file_and_work_with_it(tmp_path):
    await work(tmp_path, write(".env", "A=1\n"), edit(".env", "1", "2"))
    assert (tmp_path / ".env").read_text() == "A=2\n"


async def test_a_command_can_neither_read_nor_change_them(tmp_path, sandboxed):
    fill(tmp_path, FILES | {"settings/dev": ENV, "plain": "near-south\n"})
    (tmp_path / "link").symlink_to(".env")
    (tmp_path / "prod.env").symlink_to("settings/dev")
    (tmp_path / "gone.env").symlink_to("nowhere")
    shown, _ = await work(
        tmp_path, bash("cat link prod.env; grep -r . ."), bash("echo > .env; rm -rf api deploy")
    )
    assert ("near-south" in shown, "far-north" in shown) == (True, False)
    assert {name: (tmp_path / name).read_text() for name in FILES} == FILES


async def test_a_secret_file_that_appears_between_commands_is_hidden(
    tmp_path, sandboxed, monkeypatch
):
    monkeypatch.setattr(secrets, "_SETTLED_NS", 0)
    fill(tmp_path, {"a/b/plain": "near-south\n"})
    look = bash("grep -r . .")
    _, shown = await work(tmp_path, look, lambda _: fill(tmp_path, {"a/b/.env": ENV}), look)
    assert ("near-south" in shown, "far-north" in shown) == (True, False)


def test_a_later_search_lists_only_the_folders_that_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_SETTLED_NS", 0)
    fill(tmp_path, {f"{number}/file": "" for number in range(20)})
    hidden, listed, scandir = secrets.HiddenFiles(), [], os.scandir
    assert not list(hidden.under(tmp_path))
    fill(tmp_path, {"7/.env": ENV})
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    assert (list(hidden.under(tmp_path)), listed) == ([tmp_path / "7/.env"], [f"{tmp_path}/7"])


async def test_a_system_file_is_hidden_if_it_holds_a_login(tmp_path, sandboxed, monkeypatch):
    fill(tmp_path, {"a": "url = https://me:fig-leaf-23@example.test", "b": "url = near-south"})
    monkeypatch.setattr(sandbox_module, "_SYSTEM_SETTINGS", [tmp_path / "a", tmp_path / "b"])
    [shown] = await work(tmp_path, bash("cat a b"))
    assert ("near-south" in shown, "fig-leaf" in shown) == (True, False)


async def test_too_many_to_hide_is_a_refusal(tmp_path, sandboxed, monkeypatch):
    monkeypatch.setattr(sandbox_module, "MAX_HIDDEN", 2)
    fill(tmp_path, FILES)
    [said] = await work(tmp_path, bash("cat .env"))
    assert "6 files are to be hidden" in said


async def test_git_shows_no_password_from_its_settings_or_its_history(tmp_path, sandboxed):
    fill(tmp_path, {".env": "TOKEN=pear-bush-17\nREGION=far-north\n", "a": "one\n"})
    git(tmp_path, "git init -q; git add -f .; GIT commit -qm One")
    git(tmp_path, "git remote add origin https://me:fig-leaf-23@example.test/x")
    fill(tmp_path, {".env": ENV, "a": "two\n"})
    diffs, old, remote, config = await work(
        tmp_path,
        bash("git diff && git log -p"),
        bash("git show HEAD:.env"),
        bash("git remote get-url origin"),
        read(".git/config"),
    )
    assert ("+two" in diffs, "+one" in diffs, "far-north" in diffs) == (True, True, False)
    assert old.startswith("TOKEN=[redacted]\n")
    assert remote == "https://example.test/x"
    assert "hidden" in config


@pytest.mark.parametrize(
    ("rule", "opens"),
    [
        *((rule, True) for rule in ("read(.env)", "read(/.env)", "read(**/.env*)")),
        *((rule, False) for rule in ("read", "*", "read(**)", "read(.*)", "read(*.pem)")),
    ],
)
@pytest.mark.slow
async def test_only_a_rule_that_names_it_opens_it(tmp_path, sandboxed, rule, opens):
    fill(tmp_path, {".env": f"{ENV}API_KEY={KEY}\n", "id_rsa": "private"})
    *shown, other = await work(
        tmp_path,
        *(read(".env"), grep("DB_"), bash("cat .env id_rsa"), read("id_rsa")),
        permissions=Permissions(allow=[rule]),
    )
    assert [PASSWORD in text for text in shown] == [opens] * 3
    assert not any(word in text for word in (KEY, "private") for text in [*shown, other])


async def test_opening_one_leaves_other_files_as_they_were(tmp_path):
    fill(tmp_path, {"a": "text"})
    assert await work(tmp_path, read("a"), permissions=Permissions(allow=["read(.env)"])) == [
        "1\ttext"
    ]


async def test_an_approver_is_asked_only_under_a_rule_that_names_it(tmp_path):
    async def yes(request):
        return True

    fill(tmp_path, FILES)
    for rule, opens in [("read", False), ("read(.env)", True)]:
        rules = Permissions(ask=[rule])
        [shown] = await work(tmp_path, read(".env"), permissions=rules, approver=yes)
        assert ("far-north" in shown) == opens


async def test_what_read_is_denied_is_hidden_from_commands(tmp_path, sandboxed):
    fill(tmp_path, {"private/a/b": "far-north", "x/pay.csv": "far-north", "plain": "near-south"})
    rules = Permissions(deny=["read(private/**)", "read(*.csv)"])
    [shown] = await work(tmp_path, bash("grep -r . ."), permissions=rules)
    assert ("near-south" in shown, "far-north" in shown) == (True, False)


@pytest.mark.slow
async def test_a_leads_check_sees_what_the_worker_does_and_the_callers_sees_all(
    tmp_path, sandboxed
):
    async def lead(prompt):
        check = "! grep -r far-north . && grep -q south prod.env"
        return json.dumps({"tasks": [{"id": "a", "description": "Do it", "check": check}]})

    fill(tmp_path, {".env": ENV, "private": "far-north", "prod.env": "near-south"})
    rules = Permissions(allow=["read(prod.env)"], deny=["read(private)"])
    with ModelServer("Done") as server:
        team = runner_for(agent_for(server)).team
        team.add_member("lead", "lead")
        runner = TeamRunner(team, checks=[CommandCheck("grep far-north private && cat .env")])
        runner.bind_session("lead", lead)
        runner.bind_session("worker-1", session_for(server, tmp_path, permissions=rules))
        result = await runner.run_until_done("Goal")
    callers, leads = result.done_tasks[0].history[-1].checks
    assert ("DB_PASSWORD=[redacted]" in callers.output, leads.passed) == (True, True)


async def test_a_cut_line_leaves_no_half_of_a_secret(tmp_path):
    lines = ["x" * 1_992 + PASSWORD, "y" * 292 + PASSWORD + "z" * 50]
    fill(tmp_path, {".env": ENV, "long": "\n".join(lines)})
    assert "plum" not in "".join(await work(tmp_path, read("long"), grep("^y")))


CONFIG = f'key = "{KEY}"\nsize = 1\nurl = "db://app:{PASSWORD}@db"\n'


@pytest.mark.parametrize(
    "change",
    [
        lambda shown: write("conf", unnumbered(shown).replace("size = 1", "size = 2")),
        lambda shown: edit("conf", '"[redacted]"\nsize = 1', '"[redacted]"\nsize = 2'),
        lambda shown: edit("conf", unnumbered(shown), unnumbered(shown).replace("= 1", "= 2")),
    ],
)
async def test_a_file_that_is_written_back_keeps_its_secrets(tmp_path, change):
    fill(tmp_path, {".env": ENV, "conf": CONFIG})
    shown, _ = await work(tmp_path, read("conf"), change)
    assert shown.count("[redacted]") == 2
    assert (tmp_path / "conf").read_text() == CONFIG.replace("size = 1", "size = 2")


@pytest.mark.parametrize(
    "call",
    [
        write("copy", 'key = "[redacted]"'),
        write("conf", 'other = "[redacted]"'),
        edit("conf", "size = 1", 'size = "[redacted]"'),
        bash("cat > conf <<'END'\nkey = \"[redacted]\"\nEND"),
    ],
)
async def test_a_mask_that_cannot_be_put_back_is_refused(tmp_path, call):
    fill(tmp_path, {"conf": CONFIG})
    _, said = await work(tmp_path, read("conf"), call, permissions=Permissions(allow=["bash"]))
    assert "stands for a secret" in said
    assert (os.listdir(tmp_path), (tmp_path / "conf").read_text()) == (["conf"], CONFIG)


async def test_two_secrets_on_lines_that_look_alike_are_never_swapped(tmp_path):
    text = f"[a]\nkey={KEY}\n[b]\nkey={PASSWORD}\n"
    fill(tmp_path, {".env": ENV, "conf": text})
    swapped = write("conf", "[b]\nkey=[redacted]\n[a]\nkey=[redacted]\n")
    await work(tmp_path, swapped, edit("conf", "[b]\nkey=[redacted]", "[c]\nkey=[redacted]"))
    assert (tmp_path / "conf").read_text() == text.replace("[b]", "[c]")


async def test_a_mask_from_another_tool_is_refused_until_it_is_said_to_be_text(tmp_path):
    def look_up() -> str:
        return KEY

    calls = [("look_up", {}), write("a", "[redacted]"), write("b", "[redacted!]")]
    await work(tmp_path, *calls, tools=[look_up])
    assert (os.listdir(tmp_path), (tmp_path / "b").read_text()) == (["b"], "[redacted]")


@pytest.mark.parametrize("has_workspace", [True, False])
async def test_a_users_own_tool_is_not_given_the_mask_to_store(tmp_path, has_workspace):
    saved = []

    def load() -> str:
        return f"key={KEY}"

    def save(text: str) -> None:
        saved.append(text)

    def saving(text):
        return "save", {"text": text}

    calls = [saving("[redacted] 1"), ("load", {}), saving, saving("[redacted!] 2")]
    await work(tmp_path if has_workspace else None, *calls, tools=[load, save])
    assert saved == ["[redacted] 1", "[redacted] 2"]


async def test_a_private_key_is_masked_whatever_its_file_is_called(tmp_path):
    key = f"-----BEGIN PRIVATE KEY-----\n{'MadeUp1/' * 8}\n-----END PRIVATE KEY-----\n"
    code = 'START = "-----BEGIN PRIVATE KEY-----"\nclass PrivateKeyParsingFailure: ...\n'
    account = json.dumps({"private_key": key.replace("1", "2"), "zone": "north"}) + "\n"
    fill(tmp_path, {"deploy": key, "shop-41.json": account, "keys.py": code})

    def write_back(shown):
        return write("shop-41.json", unnumbered(shown).replace("north", "south"))

    shown = await work(tmp_path, read("keys.py"), read("deploy"), read("shop-41.json"), write_back)
    assert unnumbered(shown[0]) == code
    assert "MadeUp" not in str(shown)
    assert (tmp_path / "shop-41.json").read_text() == account.replace("north", "south")


@pytest.mark.slow
async def test_a_mask_in_a_command_agents_answer_is_not_written_by_the_next_worker(tmp_path):
    code = "import os; print('use', os.environ['MY_TOKEN'], os.environ['MY_KEY'])"
    env = {"MY_TOKEN": PASSWORD, "MY_KEY": "not-needed"}
    with ModelServer(script(results := [], write("a", "use [redacted]"))) as server:
        runner = runner_for(agent_for(server), tmp_path)
        runner.team.add_member("cli", "worker")
        runner.bind_session("cli", CommandExecutor([sys.executable, "-c", code], env=env))
        await run_tasks(
            runner,
            {"id": "ask", "description": "Ask", "assignee": "cli"},
            {"id": "save", "description": "Save", "assignee": "worker-1", "depends_on": ["ask"]},
        )
    assert "use [redacted] not-needed" in server.requests[0].prompt
    assert "stands for a secret" in results[0]


async def test_what_a_command_agent_repeats_of_a_secret_file_is_masked(tmp_path):
    fill(tmp_path, {".env": ENV})
    with ModelServer("unused") as server:
        runner = runner_for(agent_for(server), tmp_path)
        runner.bind_session("worker-1", CommandExecutor(["cat", ".env"]))
        result, _ = await run_tasks(runner)
    assert result.output == "DB_PASSWORD=[redacted]\nREGION=far-north"


async def test_the_masks_own_text_is_text_like_any_other(tmp_path):
    fill(tmp_path, {".env": ENV, "a": "x = '[redacted]'\n"})
    more = edit("a", "x = '[redacted]'", "x = '[redacted]'\ny = '[redacted]'")
    await work(tmp_path, read("a"), more, write("b", "[redacted]"))
    assert (tmp_path / "a").read_text() == "x = '[redacted]'\ny = '[redacted]'\n"
    assert (tmp_path / "b").read_text() == "[redacted]"


@pytest.mark.parametrize("dummy", ["not-needed", "sk-no-key-required", "lm-studio"])
async def test_a_dummy_key_garbles_nothing(tmp_path, dummy):
    fill(tmp_path, {"a": dummy})
    assert await work(tmp_path, read("a"), api_key=dummy) == [f"1\t{dummy}"]


@pytest.mark.slow
async def test_a_shared_folder_can_be_read_but_not_its_secrets_and_not_written(tmp_path, sandboxed):
    fill(tmp_path, {".gitignore": ".venv\n", ".venv/.gitignore": "*\n", ".venv/lib/.env": ENV})
    fill(tmp_path, {".venv/lib/a.py": "near-south\n"})
    git(tmp_path, "git init -q; git add .; GIT commit -qm One")
    calls = [
        *(read(".venv/lib/a.py"), read(f"{tmp_path}/.venv/lib/a.py"), grep(".-", ".venv")),
        *(bash(f"grep -r . .venv/ {tmp_path}/.venv"), read(".venv/lib/.env")),
        *(write(".venv/new", ""), edit(".venv/lib/a.py", "near", "far")),
        *(bash(f"ln -s {tmp_path}/.git/objects own"), ("glob", {"pattern": "*", "path": "own"})),
    ]
    with ModelServer(script(results := [], *calls)) as server:
        team, isolation = (
            runner_for(agent_for(server)).team,
            GitWorktrees(tmp_path, share=[".venv"]),
        )
        runner = TeamRunner(team, isolation=isolation)
        runner.bind_session("worker-1", session_for(server, tmp_path))
        await run_tasks(runner)
    assert results[:3] == ["1\tnear-south", "1\tnear-south", ".venv/lib/a.py:1:near-south"]
    assert ("near-south" in results[3], "far-north" in results[3]) == (True, False)
    assert "hidden" in results[4]
    assert ["read-only" in text for text in results[5:7]] == [True, True]
    assert "outside the workspace" in results[8]
