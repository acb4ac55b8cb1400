"""Moved."""

# ruff: noqa
from teamrunner.cli.output import write_output as write_output
