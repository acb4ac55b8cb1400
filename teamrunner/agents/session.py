"""Moved."""

# ruff: noqa
from teamrunner.agents.agent import AgentSession as AgentSession
