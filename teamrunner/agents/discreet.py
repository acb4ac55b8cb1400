"""Keeping keys out of a reply while it streams, however its pieces divide them."""

from collections.abc import Collection
from dataclasses import replace

from teamrunner.llm.protocol import LLMClient, LLMRequest, LLMResponse
from teamrunner.tools.redaction import redact, split_unsettled


class DiscreetClient:
    """Another client, whose pieces of text wait until they are known not to begin a secret."""

    def __init__(self, client: LLMClient, secrets: Collection[str]) -> None:
        self.client = client
        self._secrets = secrets
        self.max_cost = getattr(client, "max_cost", None)

    async def complete(self, request: LLMRequest) -> LLMResponse:
        show, restart, held = request.on_text, request.on_restart, ""
        assert show is not None
        assert restart is not None

        def on_text(piece: str) -> None:
            nonlocal held
            safe, held = split_unsettled(redact(held + piece, self._secrets), self._secrets)
            if safe:
                show(safe)

        async def on_restart() -> int | None:
            nonlocal held
            held = ""
            return await restart()

        reply = await self.client.complete(replace(request, on_text=on_text, on_restart=on_restart))
        if held:
            show(held)
        return reply
