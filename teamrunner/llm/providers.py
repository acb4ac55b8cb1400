"""The table of providers, and how a model's name and the environment become a `Target`.

A new provider that speaks one of the wire formats is one more row in `PROVIDERS`.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, get_args

import httpx

from teamrunner.calls.interception import offline
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.limits import checked_text
from teamrunner.core.text import quote

WireFormat = Literal["chat", "responses", "messages"]

_MAX_SETTING_CHARS = 8_000
_OLLAMA_PORT = 11434
# For a replay, which sends nothing. No name under .invalid ever resolves.
_NOWHERE = "https://replay.invalid"
# Only long values under such names count as keys, as taking out a plain word would garble text.
_KEY_SUFFIXES = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
_MIN_KEY_CHARS = 16


@dataclass(frozen=True, slots=True)
class Provider:
    """How to reach one provider. Most need only the first four fields.

    Attributes:
        url: The base URL, or "" if each user has their own.
        url_variable: The environment variable that overrides it.
        key_variables: Those that may hold the key, the preferred first. A key from one whose name
            ends in `_TOKEN` is sent as a bearer token.
        price_id: The provider's id in genai-prices, if it has one.
        wire: Its usual wire format.
        api_path: How a base URL ends. It is added to one that people usually write without it.
        key_header: The header for the key.
        header_variables: Headers that its SDK takes from variables, each with its variable.
        custom_headers_variable: A variable that holds any other headers, one a line.
        cap_field: The name of the output cap in Chat Completions.
        schemas: The output schemas that it takes: a `strict` subset, any schema `whole`, or `none`
            but plain JSON mode.
        cache_key: Whether it takes OpenAI's `prompt_cache_key`.
        reasoning_field: A field that must be on every turn with tool calls, even if empty.
        vision: Whether its models may be sent images and PDFs.
        truncates: Whether it silently cuts a prompt to the context, and counts only what it kept.
        concurrency: The default for `max_concurrency`.
        timeout: The default for `timeout`.
    """

    url: str = ""
    url_variable: str = ""
    key_variables: tuple[str, ...] = ()
    price_id: str = ""
    wire: WireFormat = "chat"
    api_path: str = ""
    key_header: str = "authorization"
    header_variables: tuple[tuple[str, str], ...] = ()
    custom_headers_variable: str = ""
    cap_field: str = "max_tokens"
    schemas: Literal["strict", "whole", "none"] = "strict"
    cache_key: bool = False
    reasoning_field: str = ""
    vision: bool = True
    truncates: bool = False
    concurrency: int = 256
    timeout: float = 600


# By the prefix of a model's name.
PROVIDERS = {
    "openai": Provider(
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        ("OPENAI_API_KEY",),
        "openai",
        header_variables=(
            ("openai-organization", "OPENAI_ORG_ID"),
            ("openai-project", "OPENAI_PROJECT_ID"),
        ),
        custom_headers_variable="OPENAI_CUSTOM_HEADERS",
        wire="responses",
        cap_field="max_completion_tokens",
        cache_key=True,
    ),
    "anthropic": Provider(
        "https://api.anthropic.com/v1",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        "anthropic",
        custom_headers_variable="ANTHROPIC_CUSTOM_HEADERS",
        wire="messages",
        api_path="/v1",
        key_header="x-api-key",
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_BASE_URL",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "google",
    ),
    "azure": Provider(
        "",
        "AZURE_OPENAI_ENDPOINT",
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        "azure",
        wire="responses",
        api_path="/openai/v1",
        key_header="api-key",
        cap_field="max_completion_tokens",
        cache_key=True,
    ),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1", "OPENROUTER_BASE_URL", ("OPENROUTER_API_KEY",), "openrouter"
    ),
    "deepseek": Provider(
        "https://api.deepseek.com",
        "DEEPSEEK_BASE_URL",
        ("DEEPSEEK_API_KEY",),
        "deepseek",
        schemas="none",
        reasoning_field="reasoning_content",
    ),
    "ollama": Provider(
        f"http://127.0.0.1:{_OLLAMA_PORT}/v1",
        "OLLAMA_HOST",
        ("OLLAMA_API_KEY",),
        api_path="/v1",
        schemas="whole",
        truncates=True,
        concurrency=4,
        timeout=1800,
    ),
    "local": Provider(schemas="whole", vision=False, concurrency=1, timeout=1800),
}
KEY_VARIABLES = frozenset(name for row in PROVIDERS.values() for name in row.key_variables)


@dataclass(frozen=True)
class Target:
    """A model, and where and how to reach it. A `local/` model has no URL until it is served."""

    model: str
    provider: Provider
    url: httpx.URL | None = field(repr=False)
    key: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Whether to switch to Responses if the server asks for that.
    may_switch: bool = False

    @cached_property
    def secrets(self) -> set[str]:
        """The key, and what may be one in the user's own headers."""
        named = dict(self.provider.header_variables)
        custom = (value.rpartition(" ")[2] for k, value in self.headers.items() if k not in named)
        return {self.key, *(value for value in custom if len(value) >= _MIN_KEY_CHARS)} - {""}

    @property
    def host(self) -> str:
        return self.url.host if self.url else ""

    @property
    def free(self) -> bool:
        """Whether the model runs on the user's own machine. Ollama also has a cloud."""
        cloud = self.name.endswith((":cloud", "-cloud")) or f".{self.host}".endswith(".ollama.com")
        return self.prefix == "local" or (self.prefix == "ollama" and not cloud)

    @property
    def prefix(self) -> str:
        return self.model.partition("/")[0]

    @property
    def name(self) -> str:
        return self.model.partition("/")[2]

    @property
    def address(self) -> str:
        """The URL without its query, which may hold a secret."""
        return str(self.url.copy_with(query=None)) if self.url else "this process"


def resolve(model: str, base_url: str | None, api_key: str | None, wire: str | None) -> Target:
    """Find a model's target, or raise `TeamConfigError`."""
    prefix, name = _split(model)
    provider = PROVIDERS[prefix]
    if wire is not None and wire not in get_args(WireFormat):
        raise TeamConfigError(unknown("wire format", str(wire), get_args(WireFormat)))
    if prefix == "local":
        if base_url or api_key or wire not in (None, "chat"):
            raise TeamConfigError(
                "a local/ model runs in this process and takes no base_url, api_key or "
                'wire_format; for a server of your own, use "openai/NAME" with its base_url'
            )
        return Target(f"local/{name}", provider, None, "")

    (url, endpoint), (source, key) = _url(prefix, provider, base_url), _key(provider, api_key)
    if source.endswith("_TOKEN"):
        provider = replace(provider, key_header="authorization")
    if prefix == "azure":
        hosted = url.host.endswith((".azure.com", ".azure.us", ".azure.cn"))
    else:
        own = httpx.URL(provider.url)
        hosted = bool(provider.key_variables) and own.scheme == "https" and url.host == own.host
    if hosted and not key and not offline():
        variable = provider.key_variables[0]
        raise TeamConfigError(f"{prefix}/{name} needs an API key: set {variable}, or pass api_key")
    if prefix == "openai" and not f".{url.host}".endswith(".api.openai.com"):
        # Some compatible servers, such as Ollama, silently ignore max_completion_tokens.
        provider = replace(provider, wire="chat", cap_field="max_tokens", cache_key=False)
    if "/deployments/" in url.path:
        provider = replace(provider, wire="chat")
    if wire is None and endpoint == "/responses":
        wire = "responses"
    if wire is not None:
        provider = replace(provider, wire=wire)  # type: ignore[arg-type]
    headers = {} if api_key == "" else _headers(provider)
    may_switch = wire is None and provider.wire == "chat"
    return Target(f"{prefix}/{name}", provider, url, key, headers, may_switch)


def keys_in_environment() -> set[str]:
    """Return the providers' keys, and what looks like a key of any other service."""
    return {
        value.strip()
        for name, value in os.environ.items()
        if name in KEY_VARIABLES or (name.endswith(_KEY_SUFFIXES) and len(value) >= _MIN_KEY_CHARS)
    }


def _split(model: str) -> tuple[str, str]:
    model = checked_text("model", model, _MAX_SETTING_CHARS).strip()
    prefix, _, name = model.partition("/")
    prefix, name = prefix.strip().lower(), name.strip()
    if not prefix or not name or not name.isprintable():
        raise TeamConfigError(
            'model must be "provider/name", such as "openai/gpt-5.4-mini" or "local/small", '
            f"not {quote(model)}"
        )
    if prefix not in PROVIDERS:
        raise TeamConfigError(unknown("provider", prefix, PROVIDERS))
    return prefix, name


def _url(prefix: str, provider: Provider, given: str | None) -> tuple[httpx.URL, str]:
    """Return the base URL, and the path of an endpoint that was given after it, if any."""
    source = "base_url" if given else provider.url_variable
    text = given or os.environ.get(source, "").strip() or provider.url
    if not text and offline():
        text = _NOWHERE
    if not text:
        raise TeamConfigError(f"{prefix}/ needs its endpoint: set {source}, or pass base_url")
    text = checked_text(source, text, _MAX_SETTING_CHARS).strip()
    # OLLAMA_HOST is usually a bare host, with or without a port.
    bare = prefix == "ollama" and "://" not in text
    try:
        url = httpx.URL(f"http://{text}" if bare else text)
        usable = url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 65_536
    except (httpx.InvalidURL, ValueError):
        usable = False
    if "@" in text and (not usable or url.userinfo):
        raise TeamConfigError(f"{source} must not hold a user name or password; pass api_key")
    if not usable or "%" in url.host or any(map(str.isspace, text)):
        shown = quote(text.partition("?")[0])
        raise TeamConfigError(
            f'{source} must be a URL like "http://localhost:8000/v1", not {shown}'
        )
    path = url.path.rstrip("/")
    endpoint = next(filter(path.endswith, ("/chat/completions", "/responses", "/messages")), "")
    path = path.removesuffix(endpoint)
    if not path.endswith(provider.api_path) and "/deployments/" not in path:
        path = path.removesuffix(provider.api_path.removesuffix("/v1")) + provider.api_path
    if bare and url.port is None and not text.endswith(":80"):
        url = url.copy_with(port=_OLLAMA_PORT)
    return url.copy_with(path=path, fragment=None), endpoint


def _key(provider: Provider, given: str | None) -> tuple[str, str]:
    """Return where the key comes from, and the key."""
    if given is not None:
        candidates = {"api_key": given}
    else:
        candidates = {name: os.environ.get(name, "") for name in provider.key_variables}
    for source, value in candidates.items():
        if not isinstance(value, str):
            raise TeamConfigError(f"{source} must be text, not {type(value).__name__}")
        if key := value.strip():
            if not (key.isascii() and key.isprintable()) or len(key) > _MAX_SETTING_CHARS:
                raise TeamConfigError(
                    f"{source} is not an API key, which is one line of at most "
                    f"{_MAX_SETTING_CHARS:,} ASCII characters; copy it again"
                )
            return source, key
    return "", ""


def _headers(provider: Provider) -> dict[str, str]:
    found = [
        (source, name, os.environ.get(source, "")) for name, source in provider.header_variables
    ]
    if source := provider.custom_headers_variable:
        lines = (line.partition(":") for line in os.environ.get(source, "").splitlines())
        found += [(source, name.strip().lower(), value) for name, _, value in lines]
    headers = {}
    for source, name, value in found:
        if value := value.strip():
            fit = value.isascii() and value.isprintable() and len(value) <= _MAX_SETTING_CHARS
            if not fit or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
                raise TeamConfigError(
                    f"{source} cannot be sent as a header, which is one line of at most "
                    f"{_MAX_SETTING_CHARS:,} ASCII characters; copy it again"
                )
            headers[name] = value
    return headers
