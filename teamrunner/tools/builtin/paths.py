"""Moved."""

# ruff: noqa
from teamrunner.tools.builtin.access import spellings as spellings
