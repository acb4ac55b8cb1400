"""One model call, as the run sees it: its text as it comes, and what it cost."""

from dataclasses import replace

from teamrunner.calls.call import report
from teamrunner.core.events import TextDelta, UsageReported
from teamrunner.core.text import clean
from teamrunner.core.usage import Usage
from teamrunner.llm.protocol import LLMClient, LLMRequest, LLMResponse

_UNCOUNTED = Usage(calls=1, cost_usd=None)


async def call_model(client: LLMClient, request: LLMRequest) -> LLMResponse:
    async def restart() -> int | None:
        report(UsageReported(_UNCOUNTED))
        report(TextDelta("", restart=True))
        return request.max_output_tokens

    response = await client.complete(replace(request, on_text=_stream, on_restart=restart))
    report(UsageReported(response.usage or _UNCOUNTED))
    return response


def _stream(text: str) -> None:
    report(TextDelta(clean(text)))
