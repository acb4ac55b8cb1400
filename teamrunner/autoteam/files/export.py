"""Writing a plan as a team file, for a person to edit and run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from teamrunner.autoteam.files.document import at, write_document
from teamrunner.autoteam.graph import among, in_order
from teamrunner.autoteam.plan import TeamPlan
from teamrunner.autoteam.seating import free_id

_COMMENT = "Edit this team as you like, then run it with: teamrunner run GOAL --team THIS_FILE"


def write_team_file(path: Path, plan: TeamPlan, settings: Mapping[str, Any]) -> None:
    """Write the team that `BuiltTeam.runner` would make, with `settings` above it."""
    with at(path):
        keys = {key: value for key, value in settings.items() if value is not None}
        comment = _COMMENT + (" --trust" if needs_trust(keys) else "")
        write_document(path, {"name": plan.team_name, **keys, "members": _members(plan)}, comment)


def needs_trust(settings: Mapping[str, Any]) -> bool:
    return any(map(settings.get, ("checks", "final_checks", "api_key_env")))


def relative_to_file(target: Path, file: Path) -> str:
    try:
        return Path(os.path.relpath(target.resolve(), file.absolute().parent.resolve())).as_posix()
    except ValueError:  # On Windows no relative path leads to another drive.
        return str(target)


def _members(plan: TeamPlan) -> list[dict[str, Any]]:
    graph, agents = plan._graph, {agent.id: agent for agent in plan.agents}
    needs = among(graph, plan._workers)
    members: list[dict[str, Any]] = []
    for id_ in in_order(graph):
        agent = agents[id_]
        members.append(
            {
                "id": id_,
                "role": "worker" if id_ in needs else "lead",
                "description": agent._description,
                "prompt": agent.system_prompt,
                "tools": agent.tool_names,
                **{key: value for key, value in agent.parameters.items() if key != "is_lead"},
                **({"depends_on": needs[id_]} if needs.get(id_) else {}),
            }
        )
    if len(needs) == len(agents):
        members.insert(0, {"id": free_id("lead", agents), "role": "lead"})
    return [*members, {"id": free_id("reviewer", agents), "role": "reviewer"}]
