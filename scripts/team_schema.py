"""Write docs/team-file.schema.json again, after a change to what a team file may hold."""

import json
from pathlib import Path

from teamrunner.autoteam.team_file import team_file_schema

target = Path(__file__).parent.parent / "docs" / "team-file.schema.json"
target.write_text(json.dumps(team_file_schema(), indent=2) + "\n")
