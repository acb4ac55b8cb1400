"""A mock reply as each wire format streams it: its content, its error if any, and its end."""

import json


def sse(*events):
    return b"".join(
        (f"event: {event['type']}\n" if "type" in event else "").encode()
        + f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
        for event in events
    )


def error_body(wire, failure):
    error = {"type": failure.type, "message": failure.message, **failure.more}
    if wire == "messages":
        return {"type": "error", "error": error}
    return {"error": {"code": failure.code, "param": failure.param, **error}}


def _deltas(reply):
    return [text for text in ([reply.text] if isinstance(reply.text, str) else reply.text) if text]


def _calls(reply, number):
    """Yield each call's id, name, and arguments in two fragments."""
    for index, (name, arguments) in enumerate(reply.tool_calls):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        yield f"call_{number}_{index}", name, (text[: len(text) // 2], text[len(text) // 2 :])


def _cache_details(reply):
    return {"cached_tokens": reply.cached_tokens, "cache_write_tokens": reply.cache_write_tokens}


def chat(reply, number):
    def chunk(delta, finish=None):
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    head = {"object": "chat.completion.chunk"}
    if reply.service_tier:
        head["service_tier"] = reply.service_tier

    events = [] if reply.reasoning is None else [chunk({"reasoning_content": reply.reasoning})]
    contents = _deltas(reply)
    if reply.parts:
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": reply.reasoning}]}
        events = [chunk({"content": [thought]})] if events else []
        contents = [[{"type": "text", "text": text}] for text in contents]
    events += [chunk({"content": content}) for content in contents]
    if reply.refusal:
        events.append(chunk({"refusal": reply.refusal}))
    for index, (id, name, (first, rest)) in enumerate(_calls(reply, number)):
        start = {"id": id, "type": "function", "function": {"name": name, "arguments": first}}
        for fragment in (start, {"function": {"arguments": rest}}):
            events.append(chunk({"tool_calls": [{"index": index, **fragment}]}))
    stops = {"end": "tool_calls" if reply.tool_calls else "stop", "refusal": "content_filter"}
    end = [chunk({}, stops.get(reply.stop, reply.stop))]
    if reply.usage:
        usage = {
            "prompt_tokens": reply.input_tokens,
            "completion_tokens": reply.output_tokens,
            "prompt_tokens_details": _cache_details(reply),
            **reply.more_usage,
        }
        end.append({**head, "choices": [], "usage": usage})
    failure = reply.error and sse(error_body("chat", reply.error))
    return sse(*events), failure, sse(*end) + b"data: [DONE]\n\n"


def responses(reply, number):
    begun = {"status": "in_progress", "output": []}
    events, output = [{"type": "response.created", "response": begun}], []

    def add(item, kind="", deltas=()):
        place = {"output_index": len(output)}
        begun = {"type": item["type"], "id": item["id"]}
        events.append({"type": "response.output_item.added", **place, "item": begun})
        events.extend({"type": f"response.{kind}.delta", **place, "delta": d} for d in deltas)
        events.append({"type": "response.output_item.done", **place, "item": item})
        output.append(item)

    if reply.reasoning is not None:
        sealed = {"summary": [], "encrypted_content": reply.reasoning}
        add({"type": "reasoning", "id": f"rs_{number}", **sealed})
    notes = []
    if reply.search:
        action = {"type": "search", "query": reply.search[0]}
        add(
            {
                "type": "web_search_call",
                "id": f"ws_{number}",
                "status": "completed",
                "action": action,
            }
        )
        place = {"start_index": 0, "end_index": 1}
        notes = [{"type": "url_citation", "url": reply.search[1], "title": "A page", **place}]
    if deltas := _deltas(reply):
        part = {
            "type": "output_text",
            "text": "".join(deltas),
            "annotations": notes,
            "logprobs": [],
        }
        said = {"role": "assistant", "status": "completed", "content": [part]}
        add({"type": "message", "id": f"msg_{number}", **said}, "output_text", deltas)
    if reply.refusal:
        said = {"role": "assistant", "content": [{"type": "refusal", "refusal": reply.refusal}]}
        add({"type": "message", "id": f"msg_{number}", **said}, "refusal", [reply.refusal])
    for id, name, fragments in _calls(reply, number):
        call = {"call_id": id, "name": name, "arguments": "".join(fragments)}
        add(
            {"type": "function_call", "id": f"fc_{id}", **call},
            "function_call_arguments",
            fragments,
        )
    status = "completed" if reply.stop == "end" else "incomplete"
    response = {
        "id": f"r{number}",
        "status": status,
        "output": output,
        "service_tier": reply.service_tier,
    }
    if reply.stop != "end":
        reasons = {"length": "max_output_tokens", "refusal": "content_filter"}
        response["incomplete_details"] = {"reason": reasons.get(reply.stop, reply.stop)}
    if reply.usage:
        response["usage"] = {
            "input_tokens": reply.input_tokens,
            "output_tokens": reply.output_tokens,
            "input_tokens_details": _cache_details(reply),
            "total_tokens": reply.input_tokens + reply.output_tokens,
            **reply.more_usage,
        }
    error = reply.error
    failure = error and sse(
        {"type": "error", "code": error.code or error.type, "message": error.message, **error.more}
    )
    return sse(*events), failure, sse({"type": f"response.{status}", "response": response})


def messages(reply, number):
    usage = {
        "input_tokens": reply.input_tokens - reply.cached_tokens - reply.cache_write_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": reply.cache_write_tokens,
        "output_tokens": 1,
        **reply.more_usage,
    }
    begun = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": []}
    begun |= {"usage": usage} if reply.usage else {}
    events, blocks = [{"type": "message_start", "message": begun}, {"type": "ping"}], []
    if reply.reasoning is not None:
        thought = {"type": "thinking_delta", "thinking": reply.reasoning}
        signature = {"type": "signature_delta", "signature": f"signed-{number}"}
        blocks.append(({"type": "thinking", "thinking": ""}, [thought, signature]))
    cited = []
    if reply.search:
        page, id = {"url": reply.search[1], "title": "A page"}, f"srvtoolu_{number}"
        query = {"type": "input_json_delta", "partial_json": json.dumps({"query": reply.search[0]})}
        found = [{"type": "web_search_result", "encrypted_content": "sealed", **page}]
        blocks += [
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": "I will search."}]),
            ({"type": "server_tool_use", "id": id, "name": "web_search", "input": {}}, [query]),
            ({"type": "web_search_tool_result", "tool_use_id": id, "content": found}, []),
        ]
        place = {"type": "web_search_result_location", "encrypted_index": "i", "cited_text": "so"}
        cited = [{"type": "citations_delta", "citation": place | page}]
    if deltas := [{"type": "text_delta", "text": text} for text in _deltas(reply)]:
        blocks.append(({"type": "text", "text": ""}, cited + deltas))
    for id, name, fragments in _calls(reply, number):
        deltas = [{"type": "input_json_delta", "partial_json": text} for text in fragments]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stops = {"end": "tool_use" if reply.tool_calls else "end_turn", "length": "max_tokens"}
    last = {"type": "message_delta", "delta": {"stop_reason": stops.get(reply.stop, reply.stop)}}
    if reply.refusal:
        details = {"type": "refusal", "explanation": reply.refusal}
        last["delta"] = {"stop_reason": "refusal", "stop_details": details}
    if reply.usage:
        last["usage"] = {"input_tokens": None, "output_tokens": reply.output_tokens}
    failure = reply.error and sse(error_body("messages", reply.error))
    return sse(*events), failure, sse(last, {"type": "message_stop"})


def gemini(reply, number):
    """Google's own format, which only its command line speaks."""
    parts = [{"text": text} for text in _deltas(reply)]
    parts += [{"functionCall": {"name": name, "args": args}} for name, args in reply.tool_calls]
    said = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
    usage = {"promptTokenCount": reply.input_tokens, "candidatesTokenCount": reply.output_tokens}
    return b"", None, sse({"candidates": [said], "usageMetadata": usage})


STREAMS = {"chat": chat, "responses": responses, "messages": messages, "gemini": gemini}
