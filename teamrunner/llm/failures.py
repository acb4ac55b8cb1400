"""Moved."""

# ruff: noqa
from teamrunner.llm.protocol import mark_billed as mark_billed
from teamrunner.llm.protocol import may_be_billed as may_be_billed
