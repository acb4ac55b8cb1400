"""What a team file may reach on this machine and beyond: folders, programs, endpoints, keys."""

import logging
import os
from pathlib import Path
from typing import Any

import httpx

from teamrunner.autoteam.files.team_format import Endpoint
from teamrunner.calls.log import logger
from teamrunner.core.errors import TeamConfigError
from teamrunner.core.text import quote
from teamrunner.llm.providers import PROVIDERS
from teamrunner.workspace.commands import checked_command, shown
from teamrunner.workspace.environment import is_loopback
from teamrunner.workspace.secrets import is_placeholder


class Reach:
    """Resolves a file's paths and models, and refuses those that need the user's trust."""

    def __init__(self, file: Path, trust: bool) -> None:
        self._folder = file.absolute().parent.resolve()
        self._trust = trust is True
        self.warnings: list[str] = []

    def path(self, written: str) -> Path:
        try:
            path = (self._folder / Path(written).expanduser()).resolve()
        except (OSError, ValueError, RuntimeError):
            raise TeamConfigError(f"{quote(written)} is not a usable path") from None
        if not path.is_relative_to(self._folder) and not path.is_relative_to(Path.cwd()):
            self._need_trust(f"{path} is outside both the file's folder and the current one")
        return path

    def unresolved(self, written: str) -> Path:
        """Return the place of what may be a link, for a caller that keeps it to one folder."""
        return Path(os.path.normpath(self._folder / os.path.expanduser(written)))

    def command(self, command: str | list[str], where: str = "") -> None:
        self._need_trust(f"this would run {quote(shown(checked_command('it', command)))}{where}")

    def repository(self, folder: Path) -> None:
        # A repository's own settings can name programs, such as filters, for git to run.
        if folder != Path.cwd():
            self._need_trust(f"this would run git in {folder}, which is not the current folder")

    def model(self, name: str) -> str:
        """Return a model's name, with the path of a local model's file resolved."""
        provider, _, rest = (part.strip() for part in name.partition("/"))
        if provider.lower() == "local" and rest.lower().endswith(".gguf"):
            return f"local/{self.path(rest)}"
        if provider.lower() == "local" and "/" in rest:
            self._need_trust(f"this would download and run the model {quote(rest)}")
        return name

    def settings(self, endpoint: Endpoint, own_url: str | None = None) -> dict[str, Any]:
        """Return `base_url`, `api_key` and `price`. `own_url`, the user's, replaces the file's."""
        url, variable = None if own_url else endpoint.base_url, endpoint.api_key_env
        nearby = url is not None and is_loopback(host := _host(url))
        if url and not nearby:
            sent = f"your prompts and the value of {variable}" if variable else "your prompts"
            self._need_trust(f"base_url would send {sent} to {quote(host)}")
        if endpoint.price and not nearby:
            self._need_trust("price would change what a cost cap counts")
        # The provider's usual variable is never sent to an address that a file chose.
        key = "" if url else None
        if variable:
            if not (key := os.environ.get(variable, "").strip()):
                raise TeamConfigError(f"api_key_env: {variable} is not set; export it")
            key = self._key(key, variable, url, endpoint.model or "")
        return {"base_url": own_url or url, "api_key": key, "price": endpoint.price}

    def _key(self, key: str, variable: str, url: str | None, model: str) -> str:
        """Without trust, a variable's value goes only to the provider that it is named for."""
        provider = model.partition("/")[0].strip().lower()
        if self._trust or is_placeholder(key) or (not url and _is_key_of(provider, variable)):
            return key
        if not url:
            self._need_trust(f"api_key_env would send the value of {variable} to {quote(provider)}")
        # Most servers on this machine want no key, so the file is still of use.
        warning = f"the value of {variable} is not sent to the file's base_url"
        self.warnings.append(warning)
        if log := logger(logging.WARNING):
            log.warning("key withheld", reason=f"{warning}; if it needs it, pass trust=True")
        return ""

    def _need_trust(self, what: str) -> None:
        if not self._trust:
            raise TeamConfigError(f"{what}; if you trust the file, pass trust=True")


def _is_key_of(provider: str, variable: str) -> bool:
    """Whether the name is the provider's usual one, or begins as that does: `OPENAI_KEY_2`."""
    usual = PROVIDERS[provider].key_variables if provider in PROVIDERS else ()
    return variable in usual or any(variable.startswith(n.split("API_KEY")[0]) for n in usual[:1])


def _host(url: str) -> str:
    try:
        # Ollama's address is often written with no scheme.
        return httpx.URL(url if "://" in url else f"http://{url}").host
    except (httpx.InvalidURL, ValueError):
        raise TeamConfigError('base_url must be a URL like "http://localhost:8000/v1"') from None
