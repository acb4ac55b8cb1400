"""From a model string and the environment to requests that reach the right place."""

import shutil
import socket
import ssl
import subprocess

import httpx
import pytest

from teamrunner.core.errors import TeamConfigError
from teamrunner.llm.client import find_route, llm_client
from teamrunner.llm.protocol import FatalLLMError, LLMClient
from teamrunner.llm.providers import PROVIDERS, Provider
from tests.support.model_calls import KEY, PRICE, Recorder, ask, client_for
from tests.support.model_server import Failure, ModelServer

pytestmark = pytest.mark.anyio

AZURE = "https://acme.openai.azure.com"


@pytest.fixture(autouse=True)
def no_network_settings(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "ssl_cert_file"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


async def sent_by(model, **options):
    transport = Recorder()
    client = llm_client(model, transport=transport, price=PRICE, **options)
    await client.complete(ask(max_output_tokens=50))
    assert isinstance(client, LLMClient)
    assert KEY not in repr(client) + repr(vars(client))
    return transport.requests[0]


@pytest.mark.parametrize(
    ("provider", "variable", "url", "header"),
    [
        ("openai", "OPENAI_API_KEY", "api.openai.com/v1/responses", "authorization"),
        ("anthropic", "ANTHROPIC_API_KEY", "api.anthropic.com/v1/messages", "x-api-key"),
        ("azure", "AZURE_OPENAI_API_KEY", "acme.openai.azure.com/openai/v1/responses", "api-key"),
        ("deepseek", "DEEPSEEK_API_KEY", "api.deepseek.com/chat/completions", "authorization"),
        (
            "openrouter",
            "OPENROUTER_API_KEY",
            "openrouter.ai/api/v1/chat/completions",
            "authorization",
        ),
        (
            "gemini",
            "GEMINI_API_KEY",
            "generativelanguage.googleapis.com/v1beta/openai/chat/completions",
            "authorization",
        ),
    ],
)
async def test_a_hosted_provider_needs_its_key_and_sends_it(
    monkeypatch, provider, variable, url, header
):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"{AZURE}/")
    monkeypatch.setenv(variable, " ")
    with pytest.raises(TeamConfigError, match=f"set {variable}"):
        llm_client(f"{provider}/m")
    monkeypatch.setenv(variable, f"{KEY}\r\n")
    sent = await sent_by(f" {provider.title()}/org/Name ")
    assert (sent.path, sent.body["model"]) == (f"https://{url}", "org/Name")
    assert sent.headers[header].removeprefix("Bearer ") == KEY


@pytest.mark.parametrize(
    ("provider", "base_url", "url"),
    [
        ("openai", "http://box:8000/v1/", "http://box:8000/v1/chat/completions"),
        ("openai", " http://box/v1/chat/completions ", "http://box/v1/chat/completions"),
        ("openai", "https://eu.api.openai.com/v1", "https://eu.api.openai.com/v1/responses"),
        ("openai", "http://box/v1/responses", "http://box/v1/responses"),
        ("anthropic", "http://box/gateway", "http://box/gateway/v1/messages"),
        ("ollama", None, "http://127.0.0.1:11434/v1/chat/completions"),
        ("ollama", "box", "http://box:11434/v1/chat/completions"),
        ("ollama", "[::1]:99", "http://[::1]:99/v1/chat/completions"),
        ("azure", f"{AZURE}/openai", f"{AZURE}/openai/v1/responses"),
        (
            "azure",
            f"{AZURE}/openai/deployments/d?api-version=1",
            f"{AZURE}/openai/deployments/d/chat/completions?api-version=1",
        ),
    ],
)
async def test_a_base_url_is_read_as_people_write_it(provider, base_url, url):
    assert (await sent_by(f"{provider}/m", base_url=base_url, api_key=KEY)).path == url


async def test_only_openais_own_host_gets_the_newer_cap_and_a_cache_key(monkeypatch):
    own = await sent_by("openai/m", api_key=KEY, wire_format="chat")
    assert own.body["max_completion_tokens"] == 50
    assert "prompt_cache_key" in own.body
    monkeypatch.setenv("OPENAI_BASE_URL", "http://box/v1")
    for other in (await sent_by("openai/m"), await sent_by("ollama/m")):
        assert other.body["max_tokens"] == 50
        assert "prompt_cache_key" not in other.body
        assert "authorization" not in other.headers


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("gpt-5", {}, 'must be "provider/name"'),
        ("openai/", {}, 'must be "provider/name"'),
        ("", {}, "model is empty"),
        (None, {}, "model must be text"),
        ("antropic/m", {}, 'did you mean "anthropic"'),
        ("azure/m", {}, "set AZURE_OPENAI_ENDPOINT"),
        ("local/tiny", {"base_url": "http://box"}, "takes no base_url"),
        *(
            ("openai/m", {"base_url": url}, "must be a URL")
            for url in (
                "box:8000",
                "ftp://box",
                "http://",
                "http://box:99999",
                "http://a b",
                "http://[",
                f"box?key={KEY}",
            )
        ),
        ("openai/m", {"base_url": f"http://me:{KEY}@box"}, "password"),
        ("openai/m", {"api_key": f"{KEY}\nx: y"}, "not an API key"),
        ("openai/m", {"api_key": f"“{KEY}”"}, "not an API key"),
        ("ollama/m", {"wire_format": "response"}, 'did you mean "responses"'),
        ("ollama/m", {"max_concurrency": 0}, "max_concurrency"),
        ("ollama/m", {"tokens_per_minute": 1.5}, "tokens_per_minute"),
        ("ollama/m", {"max_retries": -1}, "max_retries"),
        ("ollama/m", {"timeout": 0}, "timeout"),
        ("ollama/m", {"price": (1, 2)}, "Price"),
        ("ollama/m", {"transport": "fast"}, "AsyncBaseTransport"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(model, options, words):
    with pytest.raises(TeamConfigError, match=words) as caught:
        llm_client(model, **options)
    assert KEY not in str(caught.value)


async def test_an_absent_ollama_gets_advice(monkeypatch):
    monkeypatch.setattr("teamrunner.llm.client.backoff", lambda failures: 0)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OLLAMA_HOST", host := f"127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(FatalLLMError, match=f"{host}.*ollama serve.*ollama pull qwen3"):
            await llm_client("ollama/qwen3").complete(ask())


async def test_a_proxy_carries_all_but_loopback_traffic(monkeypatch):
    with ModelServer("by proxy") as proxy, ModelServer("direct") as server:
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.port}")
        far = await llm_client("ollama/m", base_url="http://model.invalid").complete(ask())
        near = await client_for(server).complete(ask())
    assert (far.message.text, near.message.text) == ("by proxy", "direct")
    assert proxy.requests[0].path == "http://model.invalid/v1/chat/completions"


def test_no_proxy_is_honoured_and_bad_network_settings_are_named(monkeypatch, tmp_path):
    url = httpx.URL("https://a.model.invalid:8443")
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.invalid")
    assert find_route(url).proxy.url.host == "proxy.invalid"
    monkeypatch.setenv("NO_PROXY", "other, .model.invalid")
    assert find_route(url).proxy is None
    monkeypatch.setenv("HTTPS_PROXY", "gopher://me:secret@proxy.invalid")
    with pytest.raises(TeamConfigError, match=r"^HTTPS_PROXY(?!.*secret)"):
        find_route(httpx.URL("https://elsewhere.invalid"))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with pytest.raises(TeamConfigError, match="SSL_CERT_FILE"):
        find_route(url)


@pytest.fixture
def certificate(tmp_path, require):
    require(shutil.which("openssl"), "openssl")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    return tmp_path / "cert.pem", tls


@pytest.mark.slow
async def test_a_private_certificate_is_trusted_only_through_ssl_cert_file(
    certificate, monkeypatch
):
    path, tls = certificate
    with ModelServer(ssl=tls) as server:
        with pytest.raises(FatalLLMError, match="set SSL_CERT_FILE"):
            await client_for(server, max_retries=0).complete(ask())
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        assert (await client_for(server).complete(ask())).message.text == "ok"
        await server.until(lambda: server.open_connections == 0)


@pytest.mark.parametrize(
    ("provider", "token", "key", "header"),
    [
        ("anthropic", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY", "x-api-key"),
        ("azure", "AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY", "api-key"),
    ],
)
async def test_a_bearer_token_stands_in_for_a_missing_key(
    monkeypatch, provider, token, key, header
):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", AZURE)
    monkeypatch.setenv(token, KEY)
    sent = (await sent_by(f"{provider}/m")).headers
    assert (sent["authorization"], sent.get(header)) == (f"Bearer {KEY}", None)
    monkeypatch.setenv(key, "the-key")
    sent = (await sent_by(f"{provider}/m")).headers
    assert (sent.get("authorization"), sent[header]) == (None, "the-key")


async def test_headers_from_the_environment_go_only_to_their_provider_and_stay_secret(monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: Bearer {KEY}")
    assert (await sent_by("openai/m", api_key="k")).headers["openai-organization"] == "org-1"
    keyless = await sent_by("openai/m", base_url="http://box/v1", api_key="")
    for other in (keyless, await sent_by("deepseek/m", api_key="k")):
        assert other.headers.keys().isdisjoint({"openai-organization", "x-gateway"})
    with ModelServer(Failure(401, f"bad {KEY}")) as server:
        with pytest.raises(FatalLLMError, match=r"bad \[key\]"):
            await client_for(server, api_key="other").complete(ask())
        assert server.requests[0].headers["x-gateway"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("variable", "value"),
    [("OPENAI_PROJECT_ID", "a\nb"), ("OPENAI_CUSTOM_HEADERS", f"two words: {KEY}")],
)
def test_a_variable_that_is_no_header_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(TeamConfigError, match=f"^{variable}(?!.*{KEY})"):
        llm_client("openai/m", api_key=KEY)


async def test_a_new_provider_is_one_row(monkeypatch):
    row = Provider("https://api.toy.invalid/v1", "TOY_BASE_URL", ("TOY_API_KEY",))
    monkeypatch.setitem(PROVIDERS, "toy", row)
    with pytest.raises(TeamConfigError, match="set TOY_API_KEY"):
        llm_client("toy/m")
    monkeypatch.setenv("TOY_API_KEY", KEY)
    sent = await sent_by("toy/m")
    assert sent.path == "https://api.toy.invalid/v1/chat/completions"
    assert sent.headers["authorization"] == f"Bearer {KEY}"
