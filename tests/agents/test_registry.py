import os

import pytest

from teamrunner.agents.definition import AgentDefinition
from teamrunner.agents.files import formats
from teamrunner.agents.registry import AgentRegistry
from teamrunner.core.errors import TeamConfigError

posix = pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")


def save(path, name, prompt="Do it."):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"---\nname: {name}\n---\n{prompt}\n")
    return path


def names(report):
    return [definition.name for definition in report.loaded]


def test_a_registry_starts_with_a_worker_and_a_lead_and_reviewer_with_fewer_tools():
    registry = AgentRegistry()
    assert len(registry) == 3
    assert {each.name: each.tools for each in registry} == {
        "lead": ("read", "glob", "grep"),
        "worker": None,
        "reviewer": ("read", "glob", "grep", "bash"),
    }


def test_a_definition_replaces_a_built_in_one_in_its_own_registry_only():
    registry, mine = AgentRegistry(), AgentDefinition("lead", prompt="Mine.")
    registry.register(mine)
    assert registry.get("lead") is mine
    assert AgentRegistry().get("lead") != mine


def test_an_unknown_name_is_answered_with_the_nearest():
    assert "wroker" not in AgentRegistry()
    with pytest.raises(TeamConfigError, match='no agent "wroker"; did you mean "worker"'):
        AgentRegistry().get("wroker")


def test_only_definitions_can_be_registered():
    with pytest.raises(TeamConfigError, match="not dict"):
        AgentRegistry().register({"name": "a"})


def test_a_folder_loads_at_any_depth_and_each_definition_knows_its_file(tmp_path, monkeypatch):
    deep = save(tmp_path / "p/.claude/agents/x/y/deep.MD", "deep")
    save(tmp_path / "p/node_modules/pkg/theirs.md", "theirs")
    (tmp_path / "p/logo.png").write_bytes(b"\x89PNG")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    registry = AgentRegistry()
    report = registry.load("~/p")
    assert (names(report), report.skipped, report.warnings) == (["deep"], (), ())
    assert (registry.source("deep"), registry.source("lead")) == (deep, None)
    registry.register(AgentDefinition("deep"))
    assert registry.source("deep") is None


def test_repeated_names_all_stay_reachable_and_take_no_real_name(tmp_path):
    first = save(tmp_path / "a.md", "tester", "One.")
    second = save(tmp_path / "b.md", "tester", "Two.")
    save(tmp_path / "c.md", "tester-2", "Three.")
    registry = AgentRegistry()
    report = registry.load(tmp_path)
    assert names(report) == ["tester", "tester-3", "tester-2"]
    assert [registry.get(name).prompt for name in names(report)] == ["One.", "Two.", "Three."]
    assert report.warnings == (f'{second}: "tester" is also in {first}; this one is "tester-3"',)
    assert registry.load(tmp_path) == report
    assert len(registry) == 6


def test_a_later_load_replaces_an_earlier_one_and_says_so(tmp_path):
    user, project = save(tmp_path / "u.md", "a", "User."), save(tmp_path / "p.md", "a", "Project.")
    registry = AgentRegistry()
    registry.load(user)
    assert registry.load(project).warnings == (f'{project}: "a" replaces the one in {user}',)
    assert registry.get("a").prompt == "Project."


@pytest.mark.parametrize("path", ["no/such/folder", "", None, "a\0b"])
def test_a_path_that_is_not_there_is_an_error(path):
    with pytest.raises(TeamConfigError, match=r"no agents can be loaded from|takes the path"):
        AgentRegistry().load(path)


@posix
def test_what_cannot_be_read_is_listed_and_stops_nothing(tmp_path):
    save(tmp_path / "z.md", "good")
    os.mkfifo(tmp_path / "pipe.md")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self.md").symlink_to("self.md")
    (tmp_path / "gone.md").symlink_to("nowhere")
    (tmp_path / "README.md").write_text("---\ndescription: About these agents\n---\n")
    (tmp_path / "wide.md").write_text("---\nname: wide\n---\n", encoding="utf-16")
    (tmp_path / "huge.md").write_bytes(b"x" * 1_000_001)
    report = AgentRegistry().load(tmp_path)
    assert names(report) == ["good"]
    assert {path.name: cause.split(":")[0].split(";")[0] for path, cause in report.skipped} == {
        "pipe.md": "not a regular file",
        "self.md": "cannot be read",
        "gone.md": "cannot be read",
        "README.md": "not an agent definition, by its name",
        "wide.md": "not UTF-8 text",
        "huge.md": "has 1,000,001 bytes",
    }


@posix
def test_links_are_followed_and_a_file_reached_twice_loads_once(tmp_path):
    save(tmp_path / "dotfiles/a.md", "a")
    (tmp_path / "agents").mkdir()
    for link in "one", "two":
        (tmp_path / "agents" / link).symlink_to(tmp_path / "dotfiles")
    assert names(AgentRegistry().load(tmp_path / "agents")) == ["a"]


def test_a_folder_that_may_not_be_listed_is_reported(tmp_path, monkeypatch):
    save(tmp_path / "locked/a.md", "a")
    save(tmp_path / "open/b.md", "b")
    real = os.listdir

    # File modes do not stop root, which CI may be.
    def listdir(path):
        if path == tmp_path / "locked":
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "listdir", listdir)
    report = AgentRegistry().load(tmp_path)
    assert names(report) == ["b"]
    assert report.skipped == ((tmp_path / "locked", "cannot be read: Permission denied"),)


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_ENTRIES"])
def test_too_large_a_folder_is_refused_whole(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(formats, limit, 2)
    for name in "abc":
        save(tmp_path / f"{name}.md", name)
    registry = AgentRegistry()
    with pytest.raises(TeamConfigError, match="holds over 2 "):
        registry.load(tmp_path)
    assert len(registry) == 3
