"""The model clients of one agent, which all its sessions share."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from anyio.lowlevel import EventLoopToken, current_token

from teamrunner.agents.model_call import Fallbacks
from teamrunner.agents.options import Model, TeamMemberOptions
from teamrunner.calls.executor import Resources
from teamrunner.calls.log import logger
from teamrunner.core.errors import TeamConfigError
from teamrunner.llm.client import HTTPModelClient, llm_client, target_of
from teamrunner.llm.prices import Price
from teamrunner.llm.protocol import LLMClient
from teamrunner.llm.providers import KEY_VARIABLES, PROVIDERS

MAX_FALLBACKS = 10
MEMBER_SETTINGS = ("wire_format", "extra_headers", "extra_body")


@dataclass(slots=True)
class _Held:
    """The `async with agent:` blocks on one event loop, and the clients that they keep open."""

    blocks: int = 0
    clients: set[HTTPModelClient] = field(default_factory=set)


class Clients:
    """Finds the client for a model's name, and keeps clients open while the agent is held."""

    def __init__(
        self,
        model: Model,
        endpoint: Mapping[str, Any],
        price: Price | None,
        aliases: Mapping[str, Model] | None,
        fallback: Sequence[Model] | None,
    ) -> None:
        """`endpoint` has the keywords of `llm_client` that hold for the provider of `model`."""
        if not isinstance(aliases, Mapping | None):
            raise TeamConfigError(f"model_aliases must be a dict, not {type(aliases).__name__}")
        if not isinstance(fallback, list | tuple | None):
            raise TeamConfigError(f"fallback must be a list of models, not {fallback!r:.80}")
        if len(fallback or ()) > MAX_FALLBACKS:
            raise TeamConfigError(f"fallback can have {MAX_FALLBACKS} models at most")
        self._aliases = {
            str(name).casefold(): _checked(target) for name, target in (aliases or {}).items()
        }
        self._endpoint = {name: value for name, value in endpoint.items() if value is not None}
        self._named: dict[str, LLMClient] = {}
        # What each of our own clients was made from, by its id.
        self._made: dict[int, tuple[str, dict[str, Any]]] = {}
        self._unresolved: set[str] = set()
        self._held: dict[EventLoopToken, _Held] = {}

        model = self._unaliased(_checked(model))
        self._provider = _provider(model) if isinstance(model, str) else None
        if isinstance(model, str):
            self._make(model, {**self._endpoint, "price": price})
        elif given := [name for name, value in {**endpoint, "price": price}.items() if value]:
            raise TeamConfigError(f"give {' and '.join(given)} to the client, not the Agent")
        self.default = self.get(model)
        self.fallbacks = Fallbacks([self.get(each) for each in fallback or ()])

    def get(self, model: Model) -> LLMClient:
        """Return the client for a model that the operator named."""
        model = self._unaliased(_checked(model))
        if not isinstance(model, str):
            return model
        if model not in self._named:
            # One provider's key must never go to another.
            self._make(model, self._endpoint if _provider(model) == self._provider else {})
        return self._named[model]

    def _make(self, model: str, settings: dict[str, Any]) -> None:
        client = self._named.setdefault(model, llm_client(model, **settings))
        self._made[id(client)] = model, settings

    def adjusted(self, client: LLMClient, options: TeamMemberOptions) -> LLMClient:
        """Return the client, or a new one like it if the member has settings of its own."""
        own = {name: value for name in MEMBER_SETTINGS if (value := getattr(options, name))}
        if not own:
            return client
        if id(client) not in self._made:
            raise TeamConfigError(f"give {' and '.join(own)} to the client, not the member")
        model, settings = self._made[id(client)]
        for name in own.keys() & settings.keys():
            if isinstance(own[name], Mapping):
                own[name] = {**settings[name], **own[name]}
        return llm_client(model, **settings | own)

    def for_definition(self, model: str | None) -> LLMClient:
        """Return the client for a name from an agent file, which may mean nothing here."""
        if model is None:
            return self.default
        if model.casefold() in self._aliases or ("/" in model and _provider(model) in PROVIDERS):
            return self.get(model)
        if model not in self._unresolved and (log := logger(logging.WARNING)):
            log.warning("no alias for this model, so the agent's own is used", model=model)
        self._unresolved.add(model)
        return self.default

    def keys(self, *others: LLMClient) -> set[str]:
        """Return the keys of these clients and `others`, and each provider's in the environment."""
        clients = (self.default, *self._named.values(), *self._aliases.values(), *others)
        keys = {key for target in map(target_of, clients) if target for key in target.secrets}
        return keys | {os.environ.get(name, "").strip() for name in KEY_VARIABLES}

    async def open(self, client: LLMClient, resources: Resources) -> None:
        """Hold a built-in client open for a run. A user's own client is the user's to open."""
        if isinstance(client, HTTPModelClient):
            await resources.hold(client, lambda: client)
            await self._keep_warm(client)

    async def hold(self) -> None:
        self._held.setdefault(current_token(), _Held()).blocks += 1
        try:
            if isinstance(self.default, HTTPModelClient):
                await self._keep_warm(self.default)
        except BaseException:
            await self.release()
            raise

    async def release(self) -> None:
        if (held := self._held.get(current_token())) is None:
            return
        held.blocks -= 1
        if not held.blocks:
            del self._held[current_token()]
            async with AsyncExitStack() as stack:
                for client in held.clients:
                    stack.push_async_exit(client)

    async def _keep_warm(self, client: HTTPModelClient) -> None:
        if (held := self._held.get(current_token())) is None:
            return
        await client.__aenter__()
        if client in held.clients or not held.blocks:
            await client.__aexit__()
        else:
            held.clients.add(client)

    def _unaliased(self, model: Model) -> Model:
        return self._aliases.get(model.casefold(), model) if isinstance(model, str) else model


def _provider(model: str) -> str:
    return model.partition("/")[0].strip().lower()


def _checked(model: object) -> Model:
    if isinstance(model, type):
        raise TeamConfigError(f"the model is the class {model.__name__}; pass an instance of it")
    if not isinstance(model, str | LLMClient):
        kind = type(model).__name__
        raise TeamConfigError(f'a model must be "provider/name" or an LLMClient, not {kind}')
    return model
