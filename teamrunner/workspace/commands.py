"""Moved."""

# ruff: noqa
from teamrunner.workspace.process import MAX_COMMAND_CHARS as MAX_COMMAND_CHARS
from teamrunner.workspace.process import Command as Command
from teamrunner.workspace.process import GivenCommand as GivenCommand
from teamrunner.workspace.process import checked_command as checked_command
from teamrunner.workspace.process import checked_path as checked_path
from teamrunner.workspace.process import checked_env as checked_env
from teamrunner.workspace.process import shown as shown
from teamrunner.workspace.process import helpful_part as helpful_part
from teamrunner.workspace.strict import strict_argv as argv_of
