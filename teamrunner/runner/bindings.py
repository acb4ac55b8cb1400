"""Moved."""

# ruff: noqa
from teamrunner.runner.members import Binding as Binding
from teamrunner.runner.members import binding_for as binding_for
from teamrunner.runner.members import is_sync as is_sync
from teamrunner.runner.members import open_member as open_binding
