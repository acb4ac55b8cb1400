"""Moved."""

# ruff: noqa
from teamrunner.llm.wire.errors import Kind as Kind
from teamrunner.llm.wire.errors import read_error as refusal
