"""Moved."""

# ruff: noqa
from teamrunner.autoteam.plan import TopologySelector as TopologySelector
