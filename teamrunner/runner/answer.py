"""Moved."""

# ruff: noqa
from teamrunner.runner.inner import UNFINISHED as UNFINISHED
from teamrunner.runner.inner import answer_of as answer_of
from teamrunner.runner.inner import shortfall_of as shortfall_of
