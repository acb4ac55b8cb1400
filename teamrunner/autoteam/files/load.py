"""Moved."""

# ruff: noqa
from teamrunner.autoteam.team_file import load_team as load_team
