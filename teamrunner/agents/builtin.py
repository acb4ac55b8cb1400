"""Moved."""

# ruff: noqa
from teamrunner.agents.definition import BUILTIN as BUILTIN
