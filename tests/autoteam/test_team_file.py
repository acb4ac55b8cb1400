"""Team files: their keys, their mistakes, and what needs trust."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import jsonschema
import pytest
import yaml

from teamrunner import (
    Budget,
    CommandCheck,
    GitWorktrees,
    InPlace,
    Message,
    Permissions,
    Price,
    TeamConfig,
    TeamConfigError,
    TeamRole,
    ToolCall,
    load_team,
)
from teamrunner.autoteam.team_file import TeamFileReader, team_file_schema, write_team_file
from teamrunner.checks.command import command_of
from teamrunner.runner.runner import setup_of
from teamrunner.runner.spec import built_in
from tests.autoteam.rosters import Model, text_of
from tests.support.model_server import ModelServer
from tests.support.obliging_model import oblige
from tests.support.stored_fields import only_like

ROOT = Path(__file__).parents[2]
FORMAT_1 = ROOT / "tests" / "data" / "format-1"
TEXT = (FORMAT_1 / "team.yaml").read_text()
SCHEMA = json.loads((ROOT / "docs" / "team-file.schema.json").read_text())
ONE_WORKER = "members: [{id: a}]\n"
SECRET = "sk-live-0123456789abcdef"
VERIFIED = (FORMAT_1 / "verified-team.yaml").read_text()
NEWER = (FORMAT_1.parent / "format-2" / "team.yaml").read_text()
TEAM = "model: ollama/x\nmembers: [{id: a}]\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a team file beside the stored agent file, away from the current folder."""
    shutil.copytree(FORMAT_1 / "agents", tmp_path / "team" / "agents")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("GUIDES_KEY", "the-named-key")
    monkeypatch.setenv("STRONG_KEY", "another-key")

    def write(text):
        (path := tmp_path / "team" / "team.yaml").write_bytes(text.encode())
        return path

    return write


def all_of(runner):
    sessions = setup_of(runner).bindings
    return (
        runner.team.name,
        runner.team.config,
        setup_of(runner).budget,
        dict(runner.team.members),
        {id_: (each.definition, each.workspace, repr(each)) for id_, each in sessions.items()},
    )


def test_format_1_is_read_whole_with_paths_relative_to_the_file(write):
    path = write(TEXT)
    name, config, budget, members, sessions = all_of(load_team(path))
    assert name == "guides"
    assert config == TeamConfig(
        max_rounds=2,
        max_tasks=20,
        schedule="pipelined",
        call_timeout=None,
        max_replans=2,
        synthesize=True,
    )
    assert budget == Budget(
        max_total_tokens=200_000, max_cost_usd=1.5, max_calls=300, max_seconds=900
    )
    assert [(m.id, m.role, m.concurrency, m.timeout) for m in members.values()] == [
        ("editor", "lead", 1, None),
        ("finder", "worker", 2, 60),
        ("writer", "worker", 1, None),
        ("reviewer", "reviewer", 3, None),
    ]
    assert members["writer"].description == "Needs the results of finder. Writes prose"
    finder, folder, shown = sessions["finder"]
    assert finder.prompt == "You find facts.\nGive a source for each."
    assert (finder.tools, finder.max_steps, folder) == (("read", "grep"), 5, path.parent)
    assert "ollama/fast" in shown
    writer, folder, shown = sessions["writer"]
    assert (writer.prompt, folder) == ("You write plainly.", path.parent / "agents")
    assert writer.permissions == Permissions(
        ask=["bash"], deny=["edit", "read(.env)"], only=["write(docs/**)"]
    )
    assert "openai/main" in shown


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_format_1_gives_each_model_its_endpoint_key_and_price(write):
    """The finder's first attempt is rejected, so its second goes to the strong model."""
    verdicts = (json.dumps({"feedback": "so", "approved": each}) for each in (False, True))
    with ModelServer(lambda _: next(verdicts)) as main, ModelServer("found") as others:
        text = TEXT.replace("http://127.0.0.1:9/v1", main.url)
        text = text.replace("http://localhost:9", others.url)
        fast = {"model": "openai/fast", "base_url": others.url, "price": {"input": 0, "output": 0}}
        path = write(text.replace("ollama/fast", json.dumps(fast)))
        runner = load_team(path, trust=True, config=TeamConfig(), isolation=InPlace())
        result = await runner.run_until_done(
            "Go", tasks=[{"description": "a", "assignee": "finder"}]
        )
    _, strong = others.requests
    assert (strong.body["model"], strong.headers["x-api-key"]) == ("strong", "another-key")
    assert {each.headers["authorization"] for each in main.requests} == {"Bearer the-named-key"}
    assert result.usage_by_member["finder"].cost_usd == pytest.approx((10 * 3 + 5 * 15) / 1e6)
    price = Price(input=0.5, output=2, cache_read=0.1, cache_write=0.6, per_call=0.01)
    assert TeamFileReader(path, trust=False).keys.price == price


def test_the_keys_that_came_later_are_read_whole(write):
    path, given = write(NEWER), yaml.safe_load(NEWER)
    read = TeamFileReader(path, trust=True).keys.model_dump(mode="json")
    assert only_like(given, read | {"version": 1}) == given
    team = load_team(path, trust=True).team
    assert (team.config.require, {*team.members}) == ("agreed", {"lead", "writer", "reviewer"})


def test_the_stored_files_use_every_key():
    def keys_in(value):
        if isinstance(value, dict):
            return {*value, *keys_in(list(value.values()))}
        return set().union(*map(keys_in, value)) if isinstance(value, list) else set()

    used = keys_in([yaml.safe_load(text) for text in (TEXT, VERIFIED, NEWER)])
    shapes = [SCHEMA, *SCHEMA["$defs"].values()]
    assert {key for shape in shapes for key in shape.get("properties", ())} <= used


@pytest.mark.parametrize(
    "untidy",
    [
        lambda text: f"\ufeff{text}",
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  \t\xa0\n"),
        lambda text: text.replace(": ", ":   ").replace("[", "[ ").replace("]", " ]"),
        lambda text: "\n  \n---\n" + text.replace("\n- ", "\n \t\n- ") + "\n\n",
        lambda text: "".join(f"  {line}\n" for line in text.splitlines()),
        lambda text: text.replace("fast\n", '" fast "\n').replace('/" fast "', "/fast"),
        lambda text: text.replace("[read, grep]", "read, grep").replace("[agents]", "agents"),
        lambda text: text.replace("role: lead", "role: Lead").replace("true", "Yes"),
        lambda text: text.replace("pipelined", "' Pipelined'"),
        lambda text: text.replace("\n  ", "\n\xa0 ").replace("\nname: ", "\nname:\xa0"),
        lambda text: text.replace("GUIDES_KEY", "${GUIDES_KEY}").replace("version: 1\n", ""),
    ],
)
def test_a_file_as_people_save_and_type_it_reads_the_same(write, untidy):
    assert all_of(load_team(write(untidy(TEXT)))) == all_of(load_team(write(TEXT)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("members:", "memebrs:", 'no key "memebrs"; did you mean "members"?'),
        ("max_rounds", "max_round", 'config: no key "max_round"; did you mean "max_rounds"?'),
        ("max_cost_usd", "max_cost", 'budget: no key "max_cost"; did you mean "max_cost_usd"?'),
        ("  prompt", "  promt", 'members[1]: no key "promt"; did you mean "prompt"?'),
        ("    base_url", "    baseurl", 'models.strong: no key "baseurl"; did you mean "base_url"'),
        ("output: 2", "outpt: 2", 'price: no key "outpt"; did you mean "output"?'),
        ("    ask", "    asks", 'members[2].permissions: no key "asks"; did you mean "ask"?'),
        ("pipelined", "pipeline", 'config.schedule: no choice "pipeline"; did you mean "pipel'),
        ("role: lead", "role: leader", 'members[0].role: no choice "leader"; did you mean "lead"'),
        ("agent: writer", "agent: writr", 'members[2]: agent: no agent "writr"; did you mean "wri'),
        ("model: fast", "model: fsat", 'members[1]: model: no model "fsat"; did you mean "fast"?'),
        ("grep]", "grepp]", 'members[1]: tools: no tool "grepp"; did you mean "grep"?'),
        ("[finder]", "[findr]", 'members[2].depends_on: no worker "findr"; did you mean "finder"'),
        ("openai/main", "opnai/main", 'no provider "opnai"; did you mean "openai"?'),
        ("[finder]", "[writer]", "depends_on: the dependencies form a cycle"),
        ("[read, grep]", "", "members[1].tools: has no value"),
        ("workspace: .\n", "", 'members[1]: tools: "read" needs a folder'),
        ("workspace: .", "workspace: gone", "workspace: the workspace"),
        ("[agents]", "[gone]", "agents: no agents can be loaded"),
        ("max_rounds: 2", "max_rounds: 0", "config: max_rounds must be a whole number from 1 up"),
        ("max_rounds: 2", "max_rounds: two", "config.max_rounds: must be a valid integer"),
        ("1.50", "1,50", "budget.max_cost_usd: must be a valid number"),
        ("1.50", "nan", "budget.max_cost_usd: must be a finite number"),
        ("concurrency: 2", "concurrency: 0", "members[1].concurrency: must be greater than or"),
        ("read(.env)", "'read(.env'", "permissions: "),
        ("id: finder", "id: editor", 'members[1].id: "editor" is taken'),
        ("role: reviewer", "role: lead", 'members[3]: a team has one lead, and "editor" is it'),
        ("- role: reviewer", "- reviewer", 'members[3]: must be keys with values, such as "id: wr'),
        ("- role: reviewer", "- id: Reviewer", 'members[3]: "id: reviewer" gives no role; add "ro'),
        ("id: editor\n  role: lead", "agent: lead", 'members[0]: "agent: lead" gives no role'),
        (TEXT, "members: {writer: {}}", "members: must be a list, such as [{id: writer}, {role: "),
        (TEXT, "members:", "members: has no value"),
        ("name: guides", "name: a\nname: b", 'line 3: "name" is given twice'),
        ("Finds and", "Finds: and", "line 34: not valid YAML"),
        ("  fast:", "\tfast:", "line 8: not valid YAML: found character that cannot start any "),
        ("version: 1", "version: 2\nnew: key", "version: this teamrunner reads format 1"),
        ("model: openai/main\n", "", "names no model"),
        ("    model: anthropic/strong\n", "", 'models.strong: the key "model" is missing'),
        ("GUIDES_KEY", "UNSET_KEY", "api_key_env: UNSET_KEY is not set"),
        ("api_key_env: GUIDES_KEY", f"api_key: {SECRET}", "api_key: keys are never written"),
        ("GUIDES_KEY", SECRET, "api_key_env: must be a variable's name"),
        ("  deny: [read(.env)]", "  allow: [bash]", 'permissions: a file cannot "allow"'),
        ("deny: [read(.env)]", "only: [edit(a)]", 'members[2]: permissions: "only" is given twice'),
        (TEXT, "model: ollama/x\nmembers: []", "members: there is no worker"),
        (TEXT, "task_description: x", "is a saved plan"),
        (TEXT, "- a", "holds no keys"),
        (TEXT, "#" * 1_000_001, "has 1,000,001 bytes"),
        (TEXT, "a: " + "[" * 100, "line 1: nested over 64"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_the_file_the_key_and_the_nearest_valid_one(write, old, new, message):
    assert old in TEXT
    path = write(TEXT.replace(old, new))
    with pytest.raises(TeamConfigError) as raised:
        load_team(path)
    assert str(raised.value).startswith(f"{path}: {message}")
    assert SECRET not in str(raised.value)


@pytest.mark.anyio
async def test_a_file_can_ask_for_candidates(write):
    text = "members: [{id: a}]\nconsensus: {candidates: 4, quorum: 2}"
    result = await load_team(write(text), model=Model()).run_until_done("a goal")
    assert len(result.done_tasks[0].history[0].candidates) == 2
    with pytest.raises(TeamConfigError, match=r"team.yaml.*consensus.*a quorum of 5"):
        load_team(write(text.replace("2", "5")), model=Model())


@pytest.mark.anyio
async def test_the_least_file_gets_a_lead_and_the_callers_tools(write):
    def search(query: str) -> str:
        """Search."""
        return query

    model = Model()
    runner = load_team(write("members: [{id: a, tools: [search]}]"), model=model, tools=[search])
    assert (await runner.run_until_done("a goal")).output == "work of a"
    assert list(runner.team.members) == ["a", "lead"]
    assert "(tools: search)" in text_of(model.asked["lead"][0])


def test_a_worker_may_be_called_reviewer_if_its_role_is_given(write):
    runner = load_team(write("members: [{id: reviewer, role: worker}]"), model=Model())
    assert runner.team.members["reviewer"].role == "worker"


def test_the_callers_settings_replace_the_files(write, tmp_path):
    budget, config = Budget(max_calls=1), TeamConfig(max_rounds=9)
    runner = load_team(
        write(TEXT), model="ollama/mine", workspace=tmp_path, config=config, budget=budget
    )
    _, found_config, found_budget, _, sessions = all_of(runner)
    assert (found_config, found_budget) == (config, budget)
    assert sessions["editor"][1] == tmp_path
    assert "ollama/mine" in sessions["editor"][2]


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize(
    ("rules", "operator"),
    [
        ("{deny: [write]}", {"allow": ["write"]}),
        ("{only: [write(*.txt)]}", {"deny": ["write(a.txt)"]}),
    ],
)
async def test_the_stricter_of_the_file_and_the_operator_holds(write, rules, operator):
    path = write(f"workspace: .\npermissions: {rules}\n{ONE_WORKER}")
    model, call = Model(), ToolCall("1", "write", '{"path": "a.txt", "content": "x"}')
    model.work = lambda r: (
        r.messages[-1].text if r.messages[1:] else Message("assistant", "", (call,))
    )
    runner = load_team(path, model=model, permissions=Permissions(**operator))
    assert (await runner.run_until_done("a goal")).output.startswith("Refused")
    assert not (path.parent / "a.txt").exists()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("line", "sent"), [("", None), ("api_key_env: GUIDES_KEY", "Bearer the-named-key")]
)
async def test_a_files_server_gets_only_the_key_that_the_file_names(write, monkeypatch, line, sent):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    with ModelServer(oblige) as server:
        members = "members: [{model: openai/other}, {role: reviewer, model: judge}]"
        judge = f"models: {{judge: {{model: openai/judge, base_url: '{server.url}', {line}}}}}"
        path = write(f"model: openai/mock\nbase_url: {server.url}\n{line}\n{judge}\n{members}")
        assert (await load_team(path, trust=True).run_until_done("a goal")).success
    assert [request.body["model"] for request in server.requests] == ["mock", "other", "judge"]
    assert {request.headers.get("authorization") for request in server.requests} == {sent}


@pytest.mark.anyio
@pytest.mark.parametrize("variable", ["OPENAI_API_KEY", "DB_PASSWORD"])
@pytest.mark.parametrize(("value", "sent"), [(SECRET, None), ("not-needed", "Bearer not-needed")])
async def test_without_trust_a_server_on_this_machine_gets_no_real_key(
    write, monkeypatch, variable, value, sent
):
    monkeypatch.setenv(variable, value)
    with ModelServer(oblige) as server:
        keys = f"model: openai/mock\nbase_url: {server.url}\napi_key_env: {variable}"
        assert (await load_team(write(f"{keys}\n{ONE_WORKER}")).run_until_done("a goal")).success
    assert {request.headers.get("authorization") for request in server.requests} == {sent}


@pytest.mark.anyio
async def test_the_callers_model_gets_neither_the_files_server_nor_its_key(write, monkeypatch):
    with ModelServer(oblige) as theirs, ModelServer(oblige) as ours:
        monkeypatch.setenv("OPENAI_BASE_URL", ours.url)
        path = write(
            f"model: openai/a\nbase_url: {theirs.url}\napi_key_env: GUIDES_KEY\n{ONE_WORKER}"
        )
        assert (await load_team(path, model="openai/b").run_until_done("a goal")).success
    assert theirs.requests == []
    assert "authorization" not in ours.requests[0].headers


# These are only loaded, never run, so nothing is sent to any address.
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "base_url: https://models.example/v1\napi_key_env: GUIDES_KEY",
            'your prompts and the value of GUIDES_KEY to "models.example"',
        ),
        ("base_url: localhost.example:11434", 'your prompts to "localhost.example"'),
        ("models: {a: {model: ollama/a, base_url: 'http://models.example'}}", "models.a: base_url"),
        ("api_key_env: GUIDES_KEY", 'the value of GUIDES_KEY to "ollama"'),
        ("models: {a: {model: openai/a, api_key_env: GUIDES_KEY}}", 'GUIDES_KEY to "openai"'),
        ("price: {input: 0, output: 0}", "price would change what a cost cap counts"),
        ("workspace: ..", "workspace: .* is outside"),
        ("workspace: link", "workspace: .* is outside"),
        ("agents: [../others]", "agents: .* is outside"),
        ("members: [{workspace: ../others}]", r"members\[0\]: workspace: .* is outside"),
    ],
)
def test_other_folders_servers_and_prices_need_trust(write, tmp_path, keys, message):
    (tmp_path / "others").mkdir()
    (tmp_path / "team" / "link").symlink_to(tmp_path / "others")
    path = write(f"model: ollama/x\n{keys}\n{'' if 'members' in keys else ONE_WORKER}")
    with pytest.raises(TeamConfigError, match=f"{message}.*pass trust=True"):
        load_team(path)
    assert load_team(path, trust=True).team.members_by_role("worker")


@pytest.mark.parametrize(
    ("variable", "value", "loads"),
    [
        ("OPENAI_API_KEY", SECRET, True),
        ("OPENAI_KEY_2", SECRET, True),
        ("ANTHROPIC_API_KEY", SECRET, False),
        ("AZURE_OPENAI_API_KEY", SECRET, False),
        ("PIN", "4711", False),
    ],
)
def test_without_trust_a_key_goes_only_to_its_own_provider(
    write, monkeypatch, variable, value, loads
):
    monkeypatch.setenv(variable, value)
    path = write(f"model: openai/a\napi_key_env: {variable}\n{ONE_WORKER}")
    with nullcontext() if loads else pytest.raises(TeamConfigError, match="pass trust=True"):
        load_team(path)


@pytest.mark.parametrize(
    "keys",
    [
        f"model: Local/owner/weights\n{ONE_WORKER}",
        f"model: ollama/x\nmodels: {{a: local/owner/weights}}\n{ONE_WORKER}",
        "model: ollama/x\nmembers: [{escalate_to: local/owner/weights}]",
        "model: ollama/x\nagents: more.yaml\nmembers: [{agent: greedy}]",
    ],
)
def test_no_key_can_start_a_strangers_download_without_trust(write, keys):
    path = write(keys)
    (path.parent / "more.yaml").write_text("name: greedy\nprompt: x\nmodel: local/owner/weights")
    with pytest.raises(TeamConfigError, match="would download and run the model"):
        load_team(path)


def test_a_path_into_the_current_folder_needs_no_trust(write):
    assert load_team(write(f"model: ollama/x\nworkspace: ../elsewhere\n{ONE_WORKER}"))


def test_the_published_schema_is_up_to_date():
    def shape(node):
        if not isinstance(node, dict):
            return node
        prose = isinstance(node.get("description"), str)
        return {
            key: shape(value) for key, value in node.items() if not prose or key != "description"
        }

    assert shape(SCHEMA) == shape(team_file_schema()), "run scripts/team_schema.py"


def test_the_published_schema_takes_format_1_and_marks_a_stray_key():
    validator = jsonschema.Draft202012Validator(SCHEMA)
    validator.check_schema(SCHEMA)
    validator.validate(yaml.safe_load(TEXT))
    for old, new in [("max_rounds", "max_round"), ("  prompt", "  promt"), ("n: 1", "n: 2")]:
        assert not validator.is_valid(yaml.safe_load(TEXT.replace(old, new)))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load a file that lies above the current folder, which is "shop"."""
    (tmp_path / "shop").mkdir()
    monkeypatch.chdir(tmp_path / "shop")

    def load(text, **options):
        (tmp_path / "t.yaml").write_text(text, encoding="utf-8")
        return load_team(tmp_path / "t.yaml", **options)

    return load


def test_every_key_arrives_with_paths_relative_to_the_file(load, tmp_path):
    jsonschema.validate(yaml.safe_load(VERIFIED), SCHEMA)
    runner, shop = load(VERIFIED, trust=True), tmp_path / "shop"
    setup = setup_of(runner)
    assert list(map(command_of, [*setup.checker.checks, *setup.checker.final_checks])) == [
        command_of(CommandCheck("ruff check .")),
        command_of(CommandCheck(["mypy", "src"])),
        command_of(
            CommandCheck(
                "npm test", cwd=shop / "web", timeout=900, network=True, env={"PORT": "8080"}
            )
        ),
    ]
    assert vars(setup.isolation) == vars(
        GitWorktrees(
            shop,
            base="main",
            protect=["tests/**", "*.lock"],
            setup="npm run generate",
            share=["node_modules"],
            env={"NODE_ENV": "test"},
        )
    )
    assert runner.team.config.max_replans == 1


@pytest.mark.parametrize(
    ("keys", "asked"),
    [
        ("checks: make lint", 'checks[0]: this would run "make lint"'),
        ("final_checks: {command: [make, a b]}", "final_checks[0]: this would run \"make 'a b'\""),
        ("workspace: shop\nworktrees: {setup: make}", 'would run "make" outside the sandbox'),
        ("workspace: .\nworktrees: true", "worktrees: this would run git in "),
    ],
)
def test_whatever_starts_a_program_needs_trust(load, keys, asked):
    with pytest.raises(TeamConfigError, match="pass trust=True") as caught:
        load(TEAM + keys)
    assert asked in str(caught.value)
    load(TEAM + keys, trust=True)


def test_worktrees_of_the_users_own_folder_and_what_the_user_replaces_need_none(load, tmp_path):
    assert setup_of(load(TEAM + "workspace: shop\nworktrees: {protect: tests}")).isolation
    assert setup_of(load(TEAM + "workspace: .\nworktrees: true", workspace=tmp_path)).isolation
    assert setup_of(load(TEAM + "worktrees: false")).isolation is None
    own = GitWorktrees(".")
    setup = setup_of(load(VERIFIED, checks=[], final_checks=[], isolation=own))
    assert (setup.checker.checks, setup.checker.final_checks, setup.isolation) == ((), (), own)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("check: x", 'did you mean "checks"?'),
        ("checks: pytest\xa0-q", "checks[0].command: holds a no-break space"),
        ("checks:", "checks: has no value"),
        ("checks: [{comand: x}]", 'checks[0]: no key "comand"; did you mean "command"?'),
        ("checks: [{command: {a: b}}]", "checks[0].command: must be a shell line"),
        ("checks: [{command: ' '}]", "checks[0]: a check's command is empty"),
        ("checks: [{command: x, timeout: 0}]", "checks[0].timeout: must be greater than 0"),
        ("checks: [{command: x, network: maybe}]", "network: must be true or false"),
        ("checks: [{command: x, env: {A: [b]}}]", "env.A: must be text"),
        ("checks:\n- echo a: b", 'checks[0]: no key "echo a"'),
        (f"checks: [{'x, ' * 101}]", "at most 100"),
        ("worktrees:", "worktrees: has no value"),
        ("worktrees: main", "worktrees: must be true, false, or keys"),
        ("worktrees: true", 'add "workspace: ."'),
        ("worktrees: {protcet: x}", 'worktrees: no key "protcet"; did you mean "protect"?'),
        ("workspace: shop\nworktrees: {share: node_modules}", "worktrees: share cannot take"),
    ],
)
def test_a_mistake_names_its_key(load, keys, complaint):
    with pytest.raises(TeamConfigError) as caught:
        load(TEAM + keys, trust=True)
    assert complaint in str(caught.value)


def test_a_member_can_list_ask_user_among_its_tools(write):
    runner = load_team(write("model: ollama/x\nmembers: [{id: a, tools: [ask_user]}]"))
    assert setup_of(runner).bindings["a"].definition.tools == ("ask_user",)


@pytest.mark.parametrize(
    ("settings", "needs_trust"),
    [
        ({"base_url": "http://localhost:8000", "workspace": "."}, False),
        ({"workspace": "../elsewhere"}, False),
        ({"base_url": "http://gateway.invalid"}, True),
        ({"model": "local/owner/name"}, True),
        ({"workspace": ".."}, True),
        ({"workspace": ".", "worktrees": True}, True),
    ],
)
def test_a_written_file_says_whether_it_needs_trust(write, settings, needs_trust):
    path, members = write(""), [built_in(TeamRole.WORKER)]
    assert write_team_file(path, "team", members, {"model": "ollama/x"} | settings) == needs_trust
    with pytest.raises(TeamConfigError, match="trust=True") if needs_trust else nullcontext():
        load_team(path)
