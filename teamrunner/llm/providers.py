"""The table of providers, and how a model's name and the environment become a `Target`.

A new provider that speaks one of the wire formats is one more row in `PROVIDERS`.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

import httpx

from teamrunner.calls.interception import offline
from teamrunner.core.errors import TeamConfigError, unknown
from teamrunner.core.limits import checked_text, too_deep
from teamrunner.core.text import quote
from teamrunner.llm import credentials
from teamrunner.llm.credentials import APIKey, Credentials

WireFormat = Literal["chat", "responses", "messages"]

_MAX_SETTING_CHARS = 8_000
_MAX_BODY_CHARS = 100_000
_OLLAMA_PORT = 11434
# For a replay, which sends nothing. No name under .invalid ever resolves.
_NOWHERE = "https://replay.invalid"
# Only long values under such names count as keys, as taking out a plain word would garble text.
_KEY_SUFFIXES = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
_MIN_KEY_CHARS = 16
# A user's values for these would break the exchange, or spend what no budget has reserved.
_OUR_HEADERS = ("host", "content-length", "content-type", "transfer-encoding", "accept-encoding")
_OUR_FIELDS = {
    *("model", "messages", "input", "system", "instructions", "stream", "tools", "n", "best_of"),
    *("max_tool_calls", "max_tokens", "max_completion_tokens", "max_output_tokens"),
}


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
        path: What follows the base URL, if not the wire format's own path.
        body: Fields to put into each request. `None` takes one out, and "{name}" is the model's.
        effort_field: Where the effort goes, if not in the wire format's own field.
        search_fee: If it can search the web, the dollars for a search where no price is listed.
        call_ids: The pattern that the ids of tool calls must fit, if the wire format has none.
        signs_calls: Whether it wants Gemini's signature on the tool calls that it is shown.
        families: Patterns of models' names, each with the fields that differ for those models.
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
    path: str = ""
    body: Mapping[str, str | None] = field(default_factory=dict)
    effort_field: str = ""
    search_fee: float | None = None
    call_ids: str = ""
    signs_calls: bool = False
    families: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


_AT_VERTEX = "/projects/{project}/locations/{region}"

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
        search_fee=0.025,
        call_ids=".{1,40}",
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
        search_fee=0.01,
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_BASE_URL",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "google",
        signs_calls=True,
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
        search_fee=0.035,
        call_ids=".{1,40}",
    ),
    "bedrock": Provider(
        "https://bedrock-runtime.{region}.amazonaws.com",
        "AWS_BEDROCK_BASE_URL",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        "aws",
        api_path="/openai/v1",
        cap_field="max_completion_tokens",
        families={
            r"anthropic\.|claude": {
                "wire": "messages",
                "api_path": "/anthropic/v1",
                "key_header": "x-api-key",
            },
            r"openai\.gpt-\d": {"wire": "responses"},
        },
    ),
    "vertex": Provider(
        "https://{host}/v1",
        "VERTEX_BASE_URL",
        price_id="google",
        api_path="/v1",
        path=_AT_VERTEX + "/endpoints/openapi/chat/completions",
        families={
            "^claude": {
                "wire": "messages",
                "path": _AT_VERTEX + "/publishers/anthropic/models/{name}:streamRawPredict",
                "body": {"model": None, "anthropic_version": "vertex-2023-10-16"},
                "search_fee": 0.01,
            },
            "^gemini": {"body": {"model": "google/{name}"}, "signs_calls": True},
        },
    ),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1",
        "OPENROUTER_BASE_URL",
        ("OPENROUTER_API_KEY",),
        "openrouter",
        effort_field="reasoning.effort",
    ),
    "groq": Provider(
        "https://api.groq.com/openai/v1",
        "GROQ_BASE_URL",
        ("GROQ_API_KEY",),
        "groq",
        api_path="/openai/v1",
        cap_field="max_completion_tokens",
    ),
    "mistral": Provider(
        "https://api.mistral.ai/v1",
        "MISTRAL_BASE_URL",
        ("MISTRAL_API_KEY",),
        "mistral",
        api_path="/v1",
        call_ids="[A-Za-z0-9]{9}",
    ),
    "xai": Provider(
        "https://api.x.ai/v1",
        "XAI_BASE_URL",
        ("XAI_API_KEY",),
        "x-ai",
        cap_field="max_completion_tokens",
    ),
    "together": Provider(
        "https://api.together.xyz/v1", "TOGETHER_BASE_URL", ("TOGETHER_API_KEY",), "together"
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
    # The provider's fields and then the user's, to be merged into each request.
    body: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # In place of the key.
    credentials: Credentials | None = field(default=None, repr=False)
    region: str = ""
    project: str = ""

    @property
    def secrets(self) -> set[str]:
        """The keys, and what may be one in the user's own headers."""
        fixed = self._fixed_secrets
        return {*fixed, *self.credentials.used} if self.credentials else fixed

    @cached_property
    def _fixed_secrets(self) -> set[str]:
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
    def can_search(self) -> bool:
        """Whether the provider has a web search, which Chat Completions cannot offer."""
        fits = self.provider.wire != "chat" or self.may_switch
        return fits and self.provider.search_fee is not None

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


def resolve(
    model: str,
    base_url: str | None,
    api_key: APIKey | None,
    wire: WireFormat | None,
    extra_headers: Mapping[str, str] | None = None,
    extra_body: Mapping[str, Any] | None = None,
) -> Target:
    """Find a model's target, or raise `TeamConfigError`."""
    prefix, name = _split(model)
    provider = PROVIDERS[prefix]
    for pattern, changes in provider.families.items():
        provider = replace(provider, **changes) if re.search(pattern, name) else provider
    if wire is not None and wire not in get_args(WireFormat):
        raise TeamConfigError(unknown("wire format", str(wire), get_args(WireFormat)))
    body = {key: text and text.format(name=name) for key, text in provider.body.items()}
    body |= _checked_body(extra_body)
    if prefix == "local":
        if base_url or api_key or wire not in (None, "chat"):
            raise TeamConfigError(
                "a local/ model runs in this process and takes no base_url, api_key or "
                'wire_format; for a server of your own, use "openai/NAME" with its base_url'
            )
        return Target(f"local/{name}", provider, None, "", body=body)

    source, key = ("", "") if callable(api_key) else _key(provider, api_key)
    region, project, signer = _cloud(prefix, has_key=bool(key) or api_key is not None)
    signer = credentials.KeyFunction(api_key) if callable(api_key) else signer
    if region:
        provider = replace(
            provider, url=provider.url.format(region=region, host=_vertex_host(region))
        )
    url, endpoint = _url(prefix, provider, base_url)
    if source.endswith("_TOKEN"):
        provider = replace(provider, key_header="authorization")
    if prefix == "azure":
        hosted = url.host.endswith((".azure.com", ".azure.us", ".azure.cn"))
    else:
        own = httpx.URL(provider.url)
        hosted = bool(provider.key_variables) and own.scheme == "https" and url.host == own.host
    if hosted and not (key or signer or offline()):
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
        provider = replace(provider, wire=wire)
    headers = _headers(Provider() if api_key == "" else provider, extra_headers)
    may_switch = wire is None and provider.wire == "chat" and not provider.path
    return Target(
        f"{prefix}/{name}", provider, url, key, headers, may_switch, body, signer, region, project
    )


def _cloud(prefix: str, *, has_key: bool) -> tuple[str, str, Credentials | None]:
    """Return a cloud's region, its project, and its usual credentials unless there is a key."""
    if prefix not in ("bedrock", "vertex"):
        return "", "", None
    if offline():
        return "global", "replay", None
    if prefix == "bedrock":
        region = credentials.aws_region()
        return region, "", None if has_key else credentials.AWSCredentials(region)
    if not (project := credentials.google_project()) and has_key:
        raise TeamConfigError(credentials.NO_PROJECT)
    signer = None if has_key else credentials.GoogleCredentials()
    return credentials.google_region(), project, signer


def _vertex_host(region: str) -> str:
    if region in ("us", "eu"):
        return f"aiplatform.{region}.rep.googleapis.com"
    return f"{'' if region == 'global' else f'{region}-'}aiplatform.googleapis.com"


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
    # Bedrock's second host has some models under /v1 alone.
    whole = "/deployments/" in path or (url.host.startswith("bedrock-mantle.") and path == "/v1")
    if not (whole or path.endswith(provider.api_path)):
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
        if key := credentials.checked_key(source, value):
            return source, key
    return "", ""


def _headers(provider: Provider, extra: Mapping[str, str] | None) -> dict[str, str]:
    found = [
        (source, name, os.environ.get(source, "")) for name, source in provider.header_variables
    ]
    if source := provider.custom_headers_variable:
        lines = (line.partition(":") for line in os.environ.get(source, "").splitlines())
        found += [(source, name, value) for name, _, value in lines]
    if not isinstance(extra, Mapping | None):
        raise TeamConfigError(f"extra_headers must be a dict, not {type(extra).__name__}")
    for name, value in (extra or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TeamConfigError("extra_headers must map names to text")
        if name.strip().lower() in _OUR_HEADERS:
            raise TeamConfigError(f"extra_headers cannot set {quote(name)}; leave it out")
        found.append((f"extra_headers[{quote(name)}]", name, value))
    headers = {}
    for source, name, value in found:
        if value := value.strip():
            fit = value.isascii() and value.isprintable() and len(value) <= _MAX_SETTING_CHARS
            if not fit or not re.fullmatch(r"[\w.-]+", name := name.strip().lower(), re.ASCII):
                raise TeamConfigError(
                    f"{source} cannot be sent as a header, which is one line of at most "
                    f"{_MAX_SETTING_CHARS:,} ASCII characters; copy it again"
                )
            headers[name] = value
    return headers


def _checked_body(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    if extra is None:
        return {}
    if not isinstance(extra, Mapping):
        raise TeamConfigError(f"extra_body must be a dict, not {type(extra).__name__}")
    try:
        text = json.dumps(dict(extra), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise TeamConfigError(f"extra_body must be JSON data ({error})") from None
    body: dict[str, Any] = json.loads(checked_text("extra_body", text, _MAX_BODY_CHARS))
    if too_deep(body):
        raise TeamConfigError("extra_body is nested too deeply")
    for name in sorted(body.keys() & _OUR_FIELDS):
        hint = "use max_output_tokens" if name.endswith("tokens") else "leave it out"
        raise TeamConfigError(f"extra_body cannot set {quote(name)}; {hint}")
    return body
