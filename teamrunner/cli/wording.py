"""Moved."""

# ruff: noqa
from teamrunner.cli.output import harmless as harmless
from teamrunner.cli.output import verbatim as verbatim
from teamrunner.cli.output import one_line as one_line
from teamrunner.cli.output import readable as readable
from teamrunner.cli.output import in_flags as in_flags
from teamrunner.cli.output import counted as counted
from teamrunner.cli.output import duration as duration
from teamrunner.cli.output import dollars as dollars
