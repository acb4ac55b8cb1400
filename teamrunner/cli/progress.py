"""Moved."""

# ruff: noqa
from teamrunner.core.timeline import Timeline as Progress
