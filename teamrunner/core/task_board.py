"""Moved."""

# ruff: noqa
from teamrunner.core.team import TeamTaskBoard as TeamTaskBoard
