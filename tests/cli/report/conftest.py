import logging

import pytest
import structlog


@pytest.fixture(autouse=True)
def logging_as_it_was(monkeypatch):
    """The command takes over the logs of its process, which here is ours."""
    monkeypatch.setattr(logging, "lastResort", logging.lastResort)
    yield
    structlog.reset_defaults()
