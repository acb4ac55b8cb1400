"""Moved."""

# ruff: noqa
from teamrunner.cli.output import Status as Status
