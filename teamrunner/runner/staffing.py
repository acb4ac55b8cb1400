"""Moved."""

# ruff: noqa
from teamrunner.runner.spec import MemberFactory as Staffing
