"""Moved."""

# ruff: noqa
from teamrunner.cli.report.facts import facts_of as History
