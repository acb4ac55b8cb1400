"""Moved."""

# ruff: noqa
from teamrunner.tools.permissions import BUILT_IN as BUILT_IN
from teamrunner.tools.permissions import MAX_RULE_CHARS as MAX_RULE_CHARS
from teamrunner.tools.permissions import MAX_CHOICES as MAX_CHOICES
from teamrunner.tools.permissions import Rule as Rule
