"""A team as a web application with REST and A2A routes, and an A2A agent as a member."""

from teamrunner.extras import missing

try:
    from teamrunner.integrations.web.a2a_client import A2AExecutor
    from teamrunner.integrations.web.application import TeamApp, app
except ImportError as error:
    raise missing("web", error) from error

__all__ = ["A2AExecutor", "TeamApp", "app"]
