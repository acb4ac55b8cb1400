"""Effort, the web tool, additions to requests, keys that expire, and the clouds."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jsonschema
import pytest
from pydantic import BaseModel, TypeAdapter

from teamrunner import (
    Attachment,
    BadRequestError,
    FatalLLMError,
    Message,
    OutageError,
    TeamConfigError,
    ToolCall,
    WebSearch,
    llm_client,
)
from tests.support.model_calls import KEY, PRICE, VERDICT, WEATHER, Recorder, ask, client_for
from tests.support.model_server import Failure, ModelServer, Reply

pytestmark = pytest.mark.anyio

IMAGE = Attachment(b"\x89PNG\r\n\x1a\npixels", "image/png", "shot.png")
SEARCHED = Reply("Oslo.", reasoning="sealed", search=("capital", "https://example.com/no"))
AWS = {"AWS_ACCESS_KEY_ID": "AKIDEXAMPLE", "AWS_SECRET_ACCESS_KEY": "secret/0123456789"}


@pytest.fixture(autouse=True)
def no_saved_credentials(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))


def recorded(model, reply=None, **options):
    transport = Recorder(reply)
    return llm_client(model, transport=transport, **{"api_key": KEY, **options}), transport.requests


async def with_everything(model, wire):
    """Return the bodies of a request with an image, effort and the web, and of the two after it."""
    client, sent = recorded(model, SEARCHED, wire_format=wire, price=PRICE)
    first = Message("user", "Where?", attachments=(IMAGE,))
    options = {"effort": "high", "tools": [WEATHER], "max_searches": 3 * (wire != "chat")}
    found = await client.complete(ask(first, **options))
    await client.complete(ask(first, found.message, "Sure?", **options))
    await client.complete(ask(first, allow_tool_calls=False, output_schema=VERDICT, **options))
    return [request.body for request in sent]


@pytest.mark.parametrize(
    ("wire", "name"), [("chat", "CreateChatCompletionRequest"), ("responses", "CreateResponse")]
)
async def test_they_fit_openais_published_schema(outside_data, wire, name):
    text = (outside_data("openai-schema") / "schemas.json").read_text(encoding="utf-8")
    # Every user's message in parts fits two of the choices under one of its "oneOf".
    document = json.loads(text.replace('"oneOf"', '"anyOf"'))
    schema = jsonschema.Draft202012Validator({**document, "$ref": f"#/components/schemas/{name}"})
    for body in await with_everything("openai/m", wire):
        schema.validate(body)
    assert not schema.is_valid(body | {"reasoning": {"effort": "x"}, "reasoning_effort": "x"})


@pytest.mark.slow
async def test_they_fit_the_types_of_anthropics_sdk():
    from anthropic.types.message_create_params import MessageCreateParamsStreaming

    def whole(value):
        """Read the lists too, which pydantic validates only as they are read."""
        if isinstance(value, BaseModel):
            assert not value.model_extra
            return value.model_dump(exclude_unset=True)
        if isinstance(value, dict):
            return {key: whole(each) for key, each in value.items()}
        return value if isinstance(value, str | int | None) else [whole(each) for each in value]

    adapter = TypeAdapter(MessageCreateParamsStreaming)
    for body in await with_everything("anthropic/m", "messages"):
        # A key that the types lack would be dropped, and so make a difference.
        assert whole(adapter.validate_python(body)) == body
    assert body["output_config"].keys() == {"effort", "format"}


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("openai/m", {"reasoning": {"effort": "low"}}),
        ("gemini/m", {"reasoning_effort": "low"}),
        ("openrouter/a/m", {"reasoning": {"effort": "low"}}),
        ("anthropic/m", {"output_config": {"effort": "low"}, "thinking": {"type": "adaptive"}}),
    ],
)
async def test_effort_goes_where_the_provider_takes_it(model, fields):
    client, sent = recorded(model)
    await client.complete(ask())
    await client.complete(ask(effort="low"))
    assert sent[1].body == sent[0].body | fields


@pytest.mark.parametrize(
    ("wire", "said", "kept"),
    [
        ("chat", "Unrecognized request argument supplied: reasoning_effort", False),
        ("responses", "Unsupported parameter: 'reasoning.effort' with this model.", False),
        ("messages", "This model does not support the effort parameter.", False),
        ("messages", "adaptive thinking is not supported on this model", True),
    ],
)
async def test_a_model_that_refuses_effort_does_without_it(wire, said, kept):
    with ModelServer([Failure(400, said), "ok"]) as server:
        client = client_for(server, wire)
        for _ in range(2):
            await client.complete(ask(effort="high"))
    assert ["effort" in json.dumps(each.body) for each in server.requests] == [True, kept, kept]
    assert "thinking" not in server.requests[-1].body


@pytest.mark.parametrize(
    ("model", "fee"), [("anthropic/claude-sonnet-5-5", 0.01), ("openai/gpt-5.4-mini", 0.01)]
)
async def test_a_search_has_its_sources_and_its_fee(model, fee):
    client, _ = recorded(model, SEARCHED)
    plain = await recorded(model)[0].complete(ask())
    found = await client.complete(ask(max_searches=3))
    assert found.message.text == "Oslo."
    assert found.search == WebSearch(("capital",), {"https://example.com/no": "A page"})
    assert found.usage.cost_usd == pytest.approx(plain.usage.cost_usd + fee)
    assert client.max_cost(9, 9, 3) == pytest.approx(client.max_cost(9, 9) + 3 * fee)


async def test_a_search_takes_responses_at_a_gateway_and_is_refused_where_there_is_none():
    client, sent = recorded("openai/m", base_url="http://127.0.0.1:9/v1")
    await client.complete(ask(max_searches=1))
    assert (sent[0].wire, sent[0].tools) == ("responses", ["web_search"])
    with pytest.raises(BadRequestError, match="deepseek/m has no web search"):
        await recorded("deepseek/m")[0].complete(ask(max_searches=1))


async def test_extra_fields_are_merged_and_extra_headers_sent_but_never_shown():
    token, body = "gateway-0123456789abcdef", {"reasoning": {"summary": "auto"}, "include": None}
    refusal = Failure(401, f"bad {token}", headers={"x-request-id": "req_7"})
    with ModelServer(["ok", refusal]) as server:
        client = client_for(server, "responses", extra_headers={"X-Gate": token}, extra_body=body)
        await client.complete(ask(effort="low"))
        with pytest.raises(FatalLLMError, match=r"bad \[key\] \[request req_7\]"):
            await client.complete(ask())
    first, second = server.requests
    assert first.body["reasoning"] == {"effort": "low", "summary": "auto"}
    assert second.body["reasoning"] == {"summary": "auto"}
    assert ("include" in first.body, first.headers["x-gate"]) == (False, token)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_body": {"max_tokens": 9}}, "use max_output_tokens"),
        ({"extra_body": {"n": 9}}, 'cannot set "n"'),
        ({"extra_body": {"a": float("nan")}}, "must be JSON"),
        ({"extra_body": ["a"]}, "must be a dict"),
        ({"extra_headers": {"Host": "elsewhere"}}, 'cannot set "Host"'),
        ({"extra_headers": {"a": "b\nc: d"}}, "one line"),
        ({"extra_headers": {"a": 1}}, "names to text"),
    ],
)
def test_additions_that_would_break_a_request_or_a_budget_are_refused(options, message):
    with pytest.raises(TeamConfigError, match=message):
        llm_client("openai/m", api_key=KEY, **options)


def test_a_dearer_tier_that_extra_body_asks_for_is_reserved_for():
    usual, fast = (
        llm_client("anthropic/claude-opus-5-5", api_key=KEY, extra_body=body).max_cost(9, 9)
        for body in (None, {"speed": "fast"})
    )
    assert fast is None or fast > usual


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_key_function_is_asked_for_each_try_and_its_keys_are_never_shown(wire, is_async):
    keys = (f"token-{n}-0123456789" for n in range(9))

    async def later():
        return next(keys)

    echo = lambda request: Failure(401, request.headers["authorization"])  # noqa: E731
    with ModelServer([Failure(503), echo]) as server:
        client = client_for(server, wire, api_key=later if is_async else lambda: next(keys))
        with pytest.raises(FatalLLMError, match=r"Bearer \[key\]"):
            await client.complete(ask())
    assert [each.headers["authorization"][:14] for each in server.requests] == [
        "Bearer token-0",
        "Bearer token-1",
    ]


@pytest.mark.parametrize("function", [lambda: 1 / 0, lambda: None, lambda: "", lambda: "a\nb"])
async def test_a_key_function_that_fails_is_an_outage_and_nothing_is_sent(function):
    client, sent = recorded("openai/m", api_key=function)
    with pytest.raises(OutageError, match="cannot get a key for openai/m"):
        await client.complete(ask())
    assert not sent


@pytest.mark.parametrize(
    ("model", "url"),
    [
        ("groq/m", "https://api.groq.com/openai/v1/chat/completions"),
        ("mistral/m", "https://api.mistral.ai/v1/chat/completions"),
        ("xai/m", "https://api.x.ai/v1/chat/completions"),
        ("together/a/m", "https://api.together.xyz/v1/chat/completions"),
        ("bedrock/us.anthropic.claude-x", "{aws}/anthropic/v1/messages"),
        ("bedrock/openai.gpt-5.4", "{aws}/openai/v1/responses"),
        ("bedrock/qwen.qwen3", "{aws}/openai/v1/chat/completions"),
        ("vertex/gemini-3", "{google}/endpoints/openapi/chat/completions"),
        ("vertex/claude-x@1", "{google}/publishers/anthropic/models/claude-x@1:streamRawPredict"),
    ],
)
async def test_each_provider_has_its_address(monkeypatch, model, url):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "shop")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "us-east5")
    client, sent = recorded(model)
    await client.complete(ask())
    assert sent[0].path == url.format(
        aws="https://bedrock-runtime.eu-west-1.amazonaws.com",
        google="https://us-east5-aiplatform.googleapis.com/v1/projects/shop/locations/us-east5",
    )
    named = {"vertex/gemini-3": "google/gemini-3", "vertex/claude-x@1": None}
    assert sent[0].body.get("model") == named.get(model, model.partition("/")[2])


async def test_bedrocks_signature_is_botocores_for_the_request_that_arrives(tmp_path):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    profile = "".join(f"{name.lower()} = {value}\n" for name, value in AWS.items())
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(f"[default]\nregion = eu-west-1\n{profile}")
    with ModelServer() as server:
        client = llm_client("bedrock/anthropic.claude-x", base_url=server.url.removesuffix("/v1"))
        await client.complete(ask("grüß dich"))
    (got,) = server.requests
    headers = {name: got.headers[name] for name in ("host", "x-amz-date")}
    request = AWSRequest("POST", f"http://{got.headers['host']}{got.path}", headers, got.content)
    request.context["timestamp"] = got.headers["x-amz-date"]
    signer = SigV4Auth(Credentials(*AWS.values()), "bedrock", "eu-west-1")
    expected = signer.signature(
        signer.string_to_sign(request, signer.canonical_request(request)), request
    )
    assert got.headers["authorization"] == (
        f"AWS4-HMAC-SHA256 Credential={signer.scope(request)}, "
        f"SignedHeaders=host;x-amz-date, Signature={expected}"
    )


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("bedrock/m", {}, "set AWS_REGION"),
        ("bedrock/m", {"AWS_REGION": "a.example/"}, "AWS_REGION cannot be"),
        ("bedrock/m", {"AWS_REGION": "eu-west-1"}, "found no AWS credentials"),
        ("bedrock/m", {"AWS_PROFILE": "nobody"}, "nobody"),
        ("vertex/m", {}, "gcloud auth application-default login"),
    ],
)
async def test_a_cloud_that_is_not_set_up_says_what_is_missing(
    monkeypatch, model, settings, message
):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TeamConfigError, match=message):
        await recorded(model, api_key=None)[0].complete(ask())


@pytest.fixture
def token_server():
    """Gives tokens that are as good as expired, and counts them."""
    given = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            given.append(f"ya29.token-{len(given)}")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": given[-1], "expires_in": 1}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/token"
        server.shutdown()


async def test_vertex_has_googles_credentials_and_renews_them(token_server, tmp_path, monkeypatch):
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65_537, 2_048).private_bytes(
        forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "shop", "client_email": "a@example.com"}
    account |= {"private_key": key.decode(), "token_uri": token_server}
    (file := tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    client, sent = recorded("vertex/claude-x", api_key=None)
    for _ in range(2):
        await client.complete(ask())
    assert "//aiplatform.googleapis.com/v1/projects/shop/locations/global/" in sent[0].path
    assert sent[0].body["anthropic_version"] == "vertex-2023-10-16"
    tokens = [request.headers["authorization"] for request in sent]
    assert tokens == ["Bearer ya29.token-1", "Bearer ya29.token-2"]


@pytest.mark.parametrize("model", ["anthropic/m", "mistral/m", "gemini/m"])
async def test_another_models_tool_calls_are_made_to_fit(model):
    client, sent = recorded(model)
    call = Message("assistant", "", (ToolCall("functions.look:0", "look", "{}"),))
    result = Message("tool", "seen", tool_call_id="functions.look:0")
    await client.complete(ask("go", call, result, call, result))
    text = json.dumps(turns := sent[0].body["messages"])
    if model == "gemini/m":
        assert text.count("skip_thought_signature_validator") == 2
        return
    made = [(turn.get("tool_calls") or turn["content"])[0]["id"] for turn in turns[1::2]]
    assert all(id_.isalnum() and len(id_) == 9 and text.count(id_) == 2 for id_ in made)
