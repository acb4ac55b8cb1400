import math

import pytest

from teamrunner import AgentTeam, TeamConfig, TeamConfigError, TeamRole
from tests.support.teams import ids


def test_members_are_kept_in_order_and_found_by_role():
    team = AgentTeam("docs")
    for id_, role in [("b", TeamRole.MEMBER), ("lead", "lead"), ("a", TeamRole.WORKER)]:
        team.add_member(id_, role)
    assert ids(team.members_by_role(TeamRole.WORKER)) == ["b", "a"]
    assert team.remove_member("b").id == "b"
    assert list(team.members) == ["lead", "a"]


def test_the_defaults_are_bounded():
    assert AgentTeam("docs").config == TeamConfig(
        max_rounds=3, max_tasks=50, schedule="rounds", call_timeout=1800, synthesize=False
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda team: team.add_member("lead", "worker"), "already has"),
        (lambda team: team.add_member("(engine)", "worker"), "choose another id"),
        (lambda team: team.add_member("other", "lead"), "one lead"),
        (lambda team: team.add_member("w", "wroker"), 'did you mean "worker"'),
        (lambda team: team.add_member(" w", "worker"), "no space"),
        (lambda team: team.add_member("w" * 201, "worker"), "200"),
        (lambda team: team.add_member("w", "worker", concurrency=0), "concurrency"),
        (lambda team: team.add_member("w", "worker", timeout=math.nan), "timeout"),
        (lambda team: team.add_member("w", "worker", description=3), "must be text"),
        (lambda team: team.remove_member("laed"), 'did you mean "lead"'),
        (lambda team: AgentTeam(""), "empty"),
        (lambda team: AgentTeam("docs", {"max_rounds": 1}), "TeamConfig"),
        (lambda team: TeamConfig(max_rounds=0), "max_rounds"),
        (lambda team: TeamConfig(max_tasks=True), "max_tasks"),
        (lambda team: TeamConfig(call_timeout=0), "call_timeout"),
        (lambda team: TeamConfig(schedule="pipeline"), 'did you mean "pipelined"'),
        (lambda team: TeamConfig(synthesize="no"), "synthesize"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, message):
    team = AgentTeam("docs")
    team.add_member("lead", TeamRole.LEAD)
    with pytest.raises(TeamConfigError, match=message):
        mistake(team)
    assert list(team.members) == ["lead"]
