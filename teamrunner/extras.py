"""What to say when an extra is missing."""

import shlex
import sys
from importlib.util import find_spec

# As in pyproject.toml. The advice names these and not teamrunner[EXTRA], which an installer may
# look for on PyPI, where that name is another project's.
REQUIREMENTS = {
    "bedrock": ["botocore>=1.40"],
    "langgraph": ["langchain-core>=1.9"],
    "local": ["gguf>=0.17", "huggingface-hub>=1.20", "numpy>=2", "xllamacpp>=2026.10"],
    "mcp": [
        "httpx2>=2.10",
        "json5>=0.12",
        "mcp>=2.4",
        "python-dotenv>=1",
        "starlette>=1.3.1",
        "uvicorn>=0.31.1",
    ],
    "openai-agents": ["openai>=3.48", "openai-agents>=0.28"],
    "otel": ["opentelemetry-api>=1.46"],
    "postgres": ["psycopg[binary]>=3.2"],
    "pydantic-ai": ["pydantic-ai-slim>=2.82"],
    "temporal": ["temporalio>=1.38"],
    "vertex": ["google-auth[requests]>=2.40"],
    "web": [
        "a2a-sdk>=1.4",
        "fastapi>=0.170",
        "sse-starlette>=5",
        "starlette>=1.11",
        "uvicorn>=0.31.1",
    ],
}

# The environments that uv makes have no pip.
_INSTALL = "{} -m pip install" if find_spec("pip") else "uv pip install --python {}"


def advice(extra: str, cause: object) -> str:
    """Name the extra, and a command that adds it to this very environment, from any folder."""
    install = _INSTALL.format(shlex.quote(sys.executable))
    packages = " ".join(f'"{requirement}"' for requirement in REQUIREMENTS[extra])
    return f"this needs the extra `{extra}` ({cause}); run: {install} {packages}"


def missing(extra: str, error: ImportError) -> ImportError:
    """The package is absent, too old, or hidden by a module of the user's, as `error` shows."""
    return type(error)(advice(extra, error), name=error.name)
