"""Moved."""

# ruff: noqa
from teamrunner.runner.setup import RunnerOptions as RunnerOptions
from teamrunner.runner.setup import ResumeOptions as ResumeOptions
from teamrunner.runner.setup import ToolOptions as ToolOptions
from teamrunner.runner.setup import RunOptions as RunOptions
from teamrunner.runner.setup import RunnerSetup as RunnerSetup
from teamrunner.runner.setup import RunRequest as RunRequest
from teamrunner.runner.setup import OnEvent as OnEvent
from teamrunner.runner.setup import ApprovePlan as ApprovePlan
from teamrunner.runner.setup import ReadyPlan as ReadyPlan
from teamrunner.runner.setup import check_roster as check_roster
from teamrunner.runner.setup import schema_of as schema_of
from teamrunner.runner.setup import checked_budget as checked_budget
from teamrunner.runner.setup import checked_metadata as checked_metadata
from teamrunner.runner.setup import checked_request as checked_request
