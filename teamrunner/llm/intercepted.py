"""Moved."""

# ruff: noqa
from teamrunner.llm.protocol import Complete as Complete
from teamrunner.llm.protocol import intercepted as intercepted
from teamrunner.llm.protocol import model_name as model_name
