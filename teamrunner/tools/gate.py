"""Moved."""

# ruff: noqa
from teamrunner.tools.permissions import ApprovalRequest as ApprovalRequest
from teamrunner.tools.permissions import Approver as Approver
from teamrunner.tools.permissions import RuleApprover as RuleApprover
from teamrunner.tools.permissions import Gate as Gate
