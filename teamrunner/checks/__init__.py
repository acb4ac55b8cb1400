"""Checks that the engine runs on a task's work, or on the whole goal."""

from teamrunner.checks.command import CheckSetupError, CommandCheck

__all__ = ["CheckSetupError", "CommandCheck"]
