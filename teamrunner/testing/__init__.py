"""Test a team, an executor or a tool with no model, key or server."""

from teamrunner.testing.fakes import FakeCall, ScriptedExecutor, ScriptedModel, fake_call, tool_call
from teamrunner.testing.recorder import record
from teamrunner.testing.recording import RecordingError
from teamrunner.testing.replayer import ReplayMismatch, ReplayWarning, replay

__all__ = [
    "FakeCall",
    "RecordingError",
    "ReplayMismatch",
    "ReplayWarning",
    "ScriptedExecutor",
    "ScriptedModel",
    "fake_call",
    "record",
    "replay",
    "tool_call",
]
