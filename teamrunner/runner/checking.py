"""Moved."""

# ruff: noqa
from teamrunner.runner.checks import Check as Check
from teamrunner.runner.checks import Checker as Checker
from teamrunner.runner.checks import checked_checks as checked_checks
from teamrunner.runner.checks import name_of as name_of
from teamrunner.runner.checks import checked_verdict as checked_verdict
