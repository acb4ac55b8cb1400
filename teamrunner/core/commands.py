"""Moved."""

# ruff: noqa
from teamrunner.core.stages import CallRequest as CallRequest
from teamrunner.core.stages import Purpose as Purpose
from teamrunner.core.stages import call_id as call_id
