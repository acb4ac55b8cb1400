"""A mock reply in one piece, for a client that asks for no stream or a server that gives none."""

import json
from functools import reduce
from operator import add

from tests.support.model_streams import STREAMS, error_body


def whole_body(request, reply):
    """Put together the events of the stream that the reply would have been."""
    if reply.error:
        return json.dumps(error_body(request.wire, reply.error)).encode()
    content, _, end = STREAMS[request.wire](reply, request.number)
    lines = (content + end).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    body = {"chat": _chat, "responses": _responses, "messages": _messages}[request.wire](events)
    return json.dumps({"id": f"r{request.number}", "model": request.body["model"], **body}).encode()


def _chat(events):
    choices = [choice for event in events for choice in event["choices"]]
    deltas = [choice["delta"] for choice in choices]
    calls = {}
    for fragment in (each for delta in deltas for each in delta.get("tool_calls", ())):
        if (call := calls.setdefault(fragment.pop("index"), fragment)) is not fragment:
            call["function"]["arguments"] += fragment["function"]["arguments"]
    pieces = [delta["content"] for delta in deltas if "content" in delta]
    message = {
        "role": "assistant",
        "content": reduce(add, pieces) if pieces else None,
        "refusal": next((delta["refusal"] for delta in deltas if "refusal" in delta), None),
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
        "service_tier": events[-1].get("service_tier"),
    }


def _responses(events):
    response = events[-1]["response"]
    if usage := response.get("usage"):
        usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
    return {"object": "response", "created_at": 1_790_000_000, **response}


def _messages(events):
    message = events[0]["message"]
    for event in events:
        if event["type"] == "content_block_start":
            message["content"].append(block := event["content_block"])
        elif event["type"] == "content_block_delta":
            [(name, piece)] = [item for item in event["delta"].items() if item[0] != "type"]
            block[name] = block.get(name, "") + piece
        elif event["type"] == "content_block_stop" and "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
        elif event["type"] == "message_delta":
            message |= event["delta"]
            if "usage" in event:
                message["usage"]["output_tokens"] = event["usage"]["output_tokens"]
    return message
