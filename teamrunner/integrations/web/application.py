"""`app`: the routes and the runs of one team, put together."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.types import Receive, Scope, Send

from teamrunner.core.errors import TeamConfigError
from teamrunner.core.limits import check_count, checked_id
from teamrunner.integrations.web.a2a_server import add_a2a
from teamrunner.integrations.web.routes import Authenticate, api_for
from teamrunner.integrations.web.tenants import TenantRuns
from teamrunner.runner.members import is_sync
from teamrunner.runner.runner import TeamRunner, setup_of
from teamrunner.runner.setup import ToolOptions


class TeamApp:
    """An ASGI application to serve or to mount, which only `app` makes."""

    def __init__(self, runs: TenantRuns, authenticate: Authenticate, max_streams: int) -> None:
        self._runs = runs
        self._api = api_for(runs, authenticate, max_streams)
        self._api.router.lifespan_context = self.lifespan
        add_a2a(self._api, runs, max_streams)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._runs.open()
        await self._api(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, service: object = None) -> AsyncIterator[None]:
        """Resume interrupted runs from the start, and hand those in flight over at the end.

        A service that mounts the application gives this as its `lifespan`, or enters it in its own.
        """
        self._runs.open()
        try:
            yield
        finally:
            await self._runs.close()


def app(
    runner: TeamRunner,
    *,
    authenticate: Authenticate,
    name: str | None = None,
    options: Callable[[str], ToolOptions] | None = None,
    max_runs: int = 100,
    max_streams: int = 1_000,
) -> TeamApp:
    """Return an ASGI application through which tenants run the team, over REST and A2A.

    Each tenant reaches only its own runs, and spends from the account of its name. It works on
    asyncio, with any number of replicas on one store.

    Args:
        runner: The team. It needs a store.
        authenticate: An async function from a Starlette `Request`, whose body is not read yet, to
            the tenant's name, or to `None` for a 401.
        name: What callers know the team as; by default its own name. Applications of one name on
            one store are replicas, which finish each other's runs.
        options: From a tenant's name to keywords of `run_until_done`, such as its own `workspace`.
            Left out, `context` is that name.
        max_runs: The most runs of one tenant in this process. Past it, a start gets a 429.
        max_streams: The same for its open streams.

    Raises:
        TeamConfigError: The runner has no store, or an argument is of the wrong kind.
    """
    if not isinstance(runner, TeamRunner) or (store := setup_of(runner).store) is None:
        raise TeamConfigError("app needs a runner with a journal; give it store=SQLiteStore(path)")
    if not callable(authenticate) or is_sync(authenticate):
        raise TeamConfigError("authenticate must be an async function from a request to a tenant")
    if not (options is None or callable(options)):
        raise TeamConfigError("options must be a function from a tenant's name to keywords")
    check_count("max_runs", max_runs)
    check_count("max_streams", max_streams)
    name = checked_id("name", runner.team.name if name is None else name)
    runs = TenantRuns(name, setup_of(runner), store, options or (lambda tenant: {}), max_runs)
    return TeamApp(runs, authenticate, max_streams)
