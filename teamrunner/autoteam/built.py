"""Moved."""

# ruff: noqa
from teamrunner.autoteam.builder import AgentGroup as AgentGroup
