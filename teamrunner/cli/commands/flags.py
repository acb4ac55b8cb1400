"""Moved."""

# ruff: noqa
from teamrunner.cli.flags import EXAMPLE_MODEL as EXAMPLE_MODEL
