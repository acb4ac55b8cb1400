"""Executors: the protocol that users implement, and what the engine knows of the built-in ones."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

from teamrunner.core.content import Attachment

T = TypeVar("T")
Execute = Callable[[str], Awaitable[str]]


@runtime_checkable
class AgentExecutor(Protocol):
    """Anything that answers a prompt. In each run, calls overlap up to its `concurrency`."""

    async def execute(self, prompt: str) -> str:
        """Return the answer. An exception fails this try, and a `FatalError` ends the run."""


class Resources(AsyncExitStack):
    """What built-in executors hold open for one run. Members that need one thing share it."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[int, Any] = {}
        # The run's secret values, which no event may hold. Anyone may add to them.
        self.secrets: set[str] = set()
        # The folders whose secrets are among them.
        self.searched: set[Path] = set()
        # For each agent that can write files: raises unless it may have these checks run on them.
        self.check_gates: list[Callable[[Sequence[str]], Awaitable[None]]] = []

    async def hold(self, owner: object, open_: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        if id(owner) not in self._held:
            self._held[id(owner)] = await self.enter_async_context(open_())
        held: T = self._held[id(owner)]
        return held


@dataclass(frozen=True, slots=True)
class Opened:
    """An executor that is ready for one run. A user's has only `execute`."""

    execute: Execute
    tools: tuple[str, ...] = ()
    # The clients that it may call, so that a cost cap can be refused if a price is unknown.
    models: tuple[object, ...] = ()
    # Whether it may run a command without asking, or None if it may run none.
    may_run: Callable[[str], bool] | None = None
    # False for a team with workers of the user's own, of whose tools and spending we know nothing.
    reserves: bool = True
    # The smallest context window of its models, if that is known.
    context_tokens: int | None = None
    # Whether it offers the tool `read_cut`, for the texts in `CallRequest.cuts`.
    reads_cuts: bool = False
    # Whether all its tool calls are reported, so that a review's quotes can be looked up.
    quotes: bool = False
    # False if it can change no file.
    writes: bool = True
    # The `HiddenFiles` of its commands, from which a check that a model wrote is kept too.
    hidden: Any = None
    # Whether it can read the user's folder until it calls `ActiveCall.make_copy`.
    asks_for_copy: bool = False
    # All that its model is told besides a call's prompt, so that a resume can notice a change.
    instructions: str = ""
    # Whether its operator has said yes to a command that no sandbox holds.
    grants: Callable[[str], bool] | None = None
    # Whether it gets the prompts for small models.
    small: bool = False
    # Raises `TeamConfigError` for an attachment that it cannot read.
    check_attachment: Callable[[Attachment], None] = lambda attachment: None
    # Set if it is another program: the most that it tells of what it spends.
    reports: Literal["cost", "tokens", "nothing"] | None = None
    # Whether that program may be told of a file.
    readable: Callable[[str], bool] = lambda path: True


class BuiltinExecutor(ABC):
    """An executor of our own. Unlike a user's, the engine opens it, and it counts its own calls."""

    workspace: Path | None = None
    # Whether it may leave a question for the inbox.
    asks_later: bool = False

    @abstractmethod
    async def open(self, resources: Resources) -> Opened:
        """Get ready for one run."""

    async def execute(self, prompt: str) -> str:
        """Answer one prompt. Outside a run, connections last for this call alone."""
        async with Resources() as resources:
            return await (await self.open(resources)).execute(prompt)
