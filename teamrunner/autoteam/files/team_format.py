"""Moved."""

# ruff: noqa
from teamrunner.autoteam.team_file import team_file_schema as team_file_schema
