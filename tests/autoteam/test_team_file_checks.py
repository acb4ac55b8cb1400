"""Checks and worktrees in team files."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from teamrunner import CommandCheck, GitWorktrees, TeamConfigError, load_team

ROOT = Path(__file__).parents[2]
TEXT = (ROOT / "tests" / "data" / "format-1" / "verified-team.yaml").read_text()
SCHEMA = json.loads((ROOT / "docs" / "team-file.schema.json").read_text())
TEAM = "model: ollama/x\nmembers: [{id: a}]\n"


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
    jsonschema.validate(yaml.safe_load(TEXT), SCHEMA)
    runner, shop = load(TEXT, trust=True), tmp_path / "shop"
    checker = runner._setup.checker
    expected = [
        CommandCheck("ruff check ."),
        CommandCheck(["mypy", "src"]),
        CommandCheck("npm test", cwd=shop / "web", timeout=900, network=True, env={"PORT": "8080"}),
        GitWorktrees(
            shop,
            base="main",
            protect=["tests/**", "*.lock"],
            setup="npm run generate",
            share=["node_modules"],
            env={"NODE_ENV": "test"},
        ),
    ]
    found = [*checker.checks, *checker.final_checks, runner._setup.isolation]
    assert list(map(vars, found)) == list(map(vars, expected))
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
    assert load(TEAM + "workspace: shop\nworktrees: {protect: tests}")._setup.isolation
    assert load(TEAM + "workspace: .\nworktrees: true", workspace=tmp_path)._setup.isolation
    assert load(TEAM + "worktrees: false")._setup.isolation is None
    own = GitWorktrees(".")
    setup = load(TEXT, checks=[], final_checks=[], isolation=own)._setup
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
