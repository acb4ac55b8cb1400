"""Keys that expire: a function of the user's, AWS's signature and Google's token."""

import inspect
import os
import re
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio.to_thread
import httpx

from teamrunner.core.errors import TeamConfigError, describe
from teamrunner.core.text import quote
from teamrunner.extras import advice

# A key, or a function that gives the key that is valid now.
APIKey = str | Callable[[], str | Awaitable[str]]

_MAX_KEY_CHARS = 8_000
# A request in flight may still have the one before.
_KEYS_KEPT = 8
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
NO_PROJECT = "vertex/ needs a project: set GOOGLE_CLOUD_PROJECT"


class Credentials(ABC):
    """Authorises each request anew. `used` has the latest secrets, to be taken out of errors."""

    # The project that they belong to, if they say.
    project = ""

    def __init__(self) -> None:
        self.used: deque[str] = deque(maxlen=_KEYS_KEPT)

    def load(self) -> None:  # noqa: B027 (a function has nothing to load)
        """Find the credentials. Blocks, or raises `TeamConfigError`."""

    @abstractmethod
    async def headers(
        self, url: httpx.URL, headers: Mapping[str, str], content: bytes
    ) -> Mapping[str, str]:
        """Return the headers to add to this request."""

    def _keep(self, secret: str) -> str:
        if secret not in self.used:
            self.used.append(secret)
        return secret


class KeyFunction(Credentials):
    """Asks for every request, as the providers' SDKs do, since such functions have a cache."""

    def __init__(self, function: Callable[[], str | Awaitable[str]]) -> None:
        super().__init__()
        self._function = function

    async def headers(self, *_: object) -> Mapping[str, str]:
        # In a list, as trio refuses a thread's result that is a coroutine.
        [key] = await anyio.to_thread.run_sync(lambda: [self._function()], abandon_on_cancel=True)
        key = checked_key("what api_key returned", await key if inspect.isawaitable(key) else key)
        if not key:
            raise TeamConfigError("api_key returned no key")
        return {"authorization": f"Bearer {self._keep(key)}"}


class AWSCredentials(Credentials):
    """Whatever botocore finds: variables, a profile, a sign-in or a role."""

    def __init__(self, region: str) -> None:
        super().__init__()
        self._region = region
        self._found: Any = None

    def load(self) -> None:
        session = _aws_session()
        try:
            self._found = session.get_credentials()
            if self._found:
                self._found.get_frozen_credentials()
        except Exception as error:
            raise TeamConfigError(f"cannot use the AWS credentials: {describe(error)}") from None
        if self._found is None:
            raise TeamConfigError(
                "bedrock/ found no AWS credentials: set AWS_PROFILE or AWS_BEARER_TOKEN_BEDROCK, "
                "or run `aws configure`"
            )

    async def headers(
        self, url: httpx.URL, headers: Mapping[str, str], content: bytes
    ) -> Mapping[str, str]:
        def sign() -> Mapping[str, str]:
            from botocore.auth import SigV4Auth
            from botocore.awsrequest import AWSRequest

            now = self._found.get_frozen_credentials()
            self._keep(now.token or now.secret_key)
            service = "bedrock-mantle" if url.host.startswith("bedrock-mantle.") else "bedrock"
            # A proxy may change the others.
            signed = {k: v for k, v in headers.items() if k == "host" or k.startswith("x-amz")}
            request = AWSRequest("POST", str(url), signed, content)
            SigV4Auth(now, service, self._region).add_auth(request)
            return {name.lower(): value for name, value in request.headers.items()}

        return await anyio.to_thread.run_sync(sign, abandon_on_cancel=True)


class GoogleCredentials(Credentials):
    """Google's application default credentials."""

    def __init__(self) -> None:
        super().__init__()
        self._found: Any = None
        self._refreshing = threading.Lock()

    def load(self) -> None:
        try:
            import google.auth
            import google.auth.transport.requests
        except ImportError as error:
            raise TeamConfigError(advice("vertex", error)) from None
        try:
            self._found, project = google.auth.default([_GOOGLE_SCOPE])
            self._refresh()
        except Exception as error:
            raise TeamConfigError(
                f"cannot use Google's credentials ({describe(error)}); "
                "run `gcloud auth application-default login`"
            ) from None
        self.project = google_project() or project or self._found.quota_project_id or ""
        if not self.project:
            raise TeamConfigError(NO_PROJECT)

    async def headers(self, *_: object) -> Mapping[str, str]:
        if not self._found.valid:
            await anyio.to_thread.run_sync(self._refresh, abandon_on_cancel=True)
        self._keep(self._found.token)
        self._found.apply(added := dict[str, str]())
        return added

    def _refresh(self) -> None:
        from google.auth.transport.requests import Request

        with self._refreshing:
            if not self._found.valid:
                self._found.refresh(Request())


def checked_key(source: str, value: object) -> str:
    if not isinstance(value, str):
        raise TeamConfigError(f"{source} must be text, not {type(value).__name__}")
    key = value.strip()
    if not (key.isascii() and key.isprintable()) or len(key) > _MAX_KEY_CHARS:
        raise TeamConfigError(
            f"{source} is not an API key, which is one line of at most "
            f"{_MAX_KEY_CHARS:,} ASCII characters; copy it again"
        )
    return key


def aws_region() -> str:
    """Return the region that the environment or the AWS profile names."""
    if region := _setting("AWS_REGION", "AWS_DEFAULT_REGION"):
        return region
    session = _aws_session()
    try:
        region = session.get_config_variable("region")
    except Exception as error:
        raise TeamConfigError(f"cannot read the AWS settings: {describe(error)}") from None
    if not region:
        raise TeamConfigError("bedrock/ needs a region: set AWS_REGION")
    return _checked_name("the AWS profile's region", region)


def google_region() -> str:
    return _setting("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION") or "global"


def google_project() -> str:
    return _setting("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")


def _setting(*variables: str) -> str:
    found = ((name, os.environ.get(name, "").strip()) for name in variables)
    return next((_checked_name(name, value) for name, value in found if value), "")


def _checked_name(source: str, value: str) -> str:
    # It becomes part of the address that gets the credentials.
    if not re.fullmatch(r"([a-z0-9.-]+:)?[a-z0-9-]{1,100}", value):
        raise TeamConfigError(f"{source} cannot be {quote(value)}")
    return value


def _aws_session() -> Any:
    try:
        import botocore.session
    except ImportError as error:
        raise TeamConfigError(advice("bedrock", error)) from None
    return botocore.session.Session()
