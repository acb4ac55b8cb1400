"""Moved."""

# ruff: noqa
from teamrunner.cli.settings import design_usage as design_usage
