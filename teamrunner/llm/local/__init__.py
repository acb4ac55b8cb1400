"""Models that run inside this process, on llama.cpp: the provider `local/`."""

from teamrunner.llm.local.model import Endpoint, LocalModel

__all__ = ["Endpoint", "LocalModel"]
