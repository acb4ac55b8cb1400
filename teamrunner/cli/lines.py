"""Moved."""

# ruff: noqa
from teamrunner.cli.view import lines_for as lines_for
