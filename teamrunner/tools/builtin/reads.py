"""Moved."""

# ruff: noqa
from teamrunner.tools.builtin.access import Reads as Reads
