"""A mock reply in one piece, for the clients of other frameworks, which ask for no stream."""

import json

from tests.support.model_streams import STREAMS


def whole_body(request, reply):
    """Put together the events of the stream that the reply would have been."""
    content, _, end = STREAMS[request.wire](reply, request.number)
    lines = (content + end).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    body = {"chat": _chat, "responses": _responses}[request.wire](events)
    return json.dumps({"id": f"r{request.number}", "model": request.body["model"], **body}).encode()


def _chat(events):
    choices = [choice for event in events for choice in event["choices"]]
    deltas = [choice["delta"] for choice in choices]
    calls = {}
    for fragment in (each for delta in deltas for each in delta.get("tool_calls", ())):
        if (call := calls.setdefault(fragment.pop("index"), fragment)) is not fragment:
            call["function"]["arguments"] += fragment["function"]["arguments"]
    message = {
        "role": "assistant",
        "content": "".join(delta.get("content", "") for delta in deltas) or None,
        "tool_calls": list(calls.values()) or None,
    }
    if usage := events[-1].get("usage"):
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
    choice = {"index": 0, "message": message, "finish_reason": choices[-1]["finish_reason"]}
    return {
        "object": "chat.completion",
        "created": 1_790_000_000,
        "choices": [choice],
        "usage": usage,
    }


def _responses(events):
    response = events[-1]["response"]
    if usage := response.get("usage"):
        usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
    return {"object": "response", "created_at": 1_790_000_000, **response}
