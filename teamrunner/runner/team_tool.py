"""Moved."""

# ruff: noqa
from teamrunner.runner.inner import TeamTool as TeamTool
from teamrunner.runner.inner import MAX_DESCRIPTION_CHARS as MAX_DESCRIPTION_CHARS
from teamrunner.runner.inner import GOAL_DESCRIPTION as _GOAL
