import math
import subprocess
import sys
from functools import cache

import genai_prices
import pytest
from genai_prices.data import providers

from teamrunner.core.errors import TeamConfigError
from teamrunner.llm import prices
from teamrunner.llm.client import llm_client
from teamrunner.llm.prices import Price, Tariff, Tokens, listed_tariff
from teamrunner.llm.providers import PROVIDERS
from tests.support.model_calls import KEY, Recorder, ask
from tests.support.model_server import Reply

CALLS = [Tokens(900, 70), Tokens(200_000, 9, 5, 7), Tokens(900_000, 800, 300, 899_000)]


@pytest.mark.parametrize("price_id", [row.price_id for row in PROVIDERS.values() if row.price_id])
@pytest.mark.slow
def test_every_model_costs_what_genai_prices_says_and_at_most_max_cost(price_id, monkeypatch):
    # One load serves all the models here, which would otherwise each make their own.
    monkeypatch.setattr(prices, "_load_list", cache(prices._load_list))
    [provider] = [provider for provider in providers if provider.id == price_id]
    names = [model.id for model in provider.models if provider.find_model(model.id)]
    assert names
    for name in names:
        tariff = listed_tariff(price_id, "http://gateway.invalid", name)
        for tokens in CALLS:
            usage = genai_prices.Usage(
                input_tokens=tokens.input,
                output_tokens=tokens.output,
                cache_read_tokens=tokens.cache_read,
                cache_write_tokens=tokens.cache_write,
            )
            listed = genai_prices.calc_price(usage, name, provider_id=price_id).total_price
            assert tariff.cost(tokens) == pytest.approx(float(listed)), name
            assert tariff.cost(tokens) <= tariff.max_cost(tokens.input, tokens.output), name


@pytest.mark.parametrize(
    ("provider", "url", "name", "listed_as"),
    [
        ("openai", "https://api.deepseek.com/v1", "deepseek-chat", ("deepseek", "deepseek-chat")),
        ("openai", "https://api.deepseek.com/v1", "gpt-4o", ("openai", "gpt-4o")),
        ("azure", "", "claude-opus-5-5", ("azure", "claude-opus-5-5")),
        ("litellm", "", "openai/gpt-4o", ("openai", "gpt-4o")),
    ],
)
def test_a_model_is_found_in_another_providers_list(provider, url, name, listed_as):
    usage = genai_prices.Usage(input_tokens=900, output_tokens=70)
    listed = genai_prices.calc_price(usage, listed_as[1], provider_id=listed_as[0]).total_price
    assert listed_tariff(provider, url, name).cost(Tokens(900, 70)) == pytest.approx(float(listed))


def test_max_cost_takes_cache_writes_and_the_dearest_tier_in_reach():
    tiers = ((0, Price(1, 10, cache_write=2)), (1000, Price(3, 20, cache_write=4)))
    tariff = Tariff(lambda when: tiers)
    assert tariff.max_cost(1000, 100) == pytest.approx((1000 * 2 + 100 * 10) / 1e6)
    assert tariff.max_cost(1001, 100) == pytest.approx((1001 * 4 + 100 * 20) / 1e6)


def test_max_cost_takes_the_dearest_hour_of_the_day():
    tariff = Tariff(lambda when: ((0, Price(0, 9 if when // 3600 % 24 == 5 else 1)),))
    assert tariff.max_cost(0, 1_000_000) == 9


@pytest.mark.anyio
async def test_an_unknown_price_is_none_until_the_user_gives_one():
    unknown = llm_client("openai/unheard-of", api_key=KEY, transport=Recorder())
    assert unknown.max_cost(1, 1) is None
    assert (await unknown.complete(ask())).usage.cost_usd is None
    given = llm_client("openai/gpt-4o", api_key=KEY, price=Price(1, 2))
    assert given.max_cost(10**6, 10**6) == 3
    assert llm_client("anthropic/claude-opus-5-5", api_key=KEY).max_cost(1, 1) > 0
    assert llm_client("ollama/m").max_cost(10**6, 10**6) == 0


@pytest.mark.parametrize("amount", [-1, math.nan, math.inf, "3", None, True])
def test_a_price_must_be_an_amount(amount):
    with pytest.raises(TeamConfigError, match=r"Price\.output"):
        Price(1, amount)


@pytest.mark.slow
def test_making_a_client_does_not_load_the_price_list():
    code = (
        "import sys; from teamrunner.llm.client import llm_client;"
        "llm_client('openai/gpt-4o', api_key='k'); sys.exit('genai_prices' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_only_the_models_in_use_are_kept_from_the_price_list():
    code = (
        "import gc; from teamrunner.llm.client import llm_client;"
        "from genai_prices.types import ModelInfo;"
        "llm_client('openai/gpt-4o', api_key='k').max_cost(1, 1); gc.collect();"
        "print(*(each.id for each in gc.get_objects() if type(each) is ModelInfo))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "gpt-4o\n"


@pytest.mark.parametrize(
    ("model", "options", "tokens"),
    [
        ("anthropic/claude-opus-5-5", {}, 1_000_000),
        ("openai/gpt-4o", {"price": Price(1, 2)}, 128_000),
        ("openai/unheard-of", {}, None),
        ("ollama/llama3", {}, None),
    ],
)
def test_a_client_knows_its_models_context_window_if_that_is_listed(model, options, tokens):
    assert llm_client(model, api_key=KEY, **options).context_tokens == tokens


async def charged(model, reply, **options):
    """Return the most that a call may cost before and after it, and what it did cost."""
    client = llm_client(model, api_key=KEY, transport=Recorder(reply), **options)
    before = client.max_cost(1_000, 100)
    cost = (await client.complete(ask())).usage.cost_usd
    return before, cost, client.max_cost(1_000, 100)


def reply(**fields):
    return Reply("ok", input_tokens=1_000, output_tokens=100, **fields)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("model", "options", "fields", "factor"),
    [
        ("openai/gpt-5.4", {}, {"service_tier": "priority"}, 2),
        ("openai/gpt-5.4", {"wire_format": "chat"}, {"service_tier": "priority"}, 2),
        ("openai/gpt-5.4", {}, {"service_tier": "flex"}, 0.5),
        ("openai/gpt-5.4", {}, {"service_tier": "default"}, 1),
        ("openai/gpt-5.4", {}, {"service_tier": "on_demand"}, 1),
        ("openai/gpt-5.4", {"base_url": "https://eu.api.openai.com/v1"}, {}, 1.1),
        ("openai/gpt-5.4", {"price": Price(2.5, 15)}, {"service_tier": "priority"}, 1),
        ("anthropic/claude-opus-5-5", {}, {"more_usage": {"inference_geo": "us"}}, 1.1),
        ("anthropic/claude-opus-5-5", {}, {"more_usage": {"inference_geo": "global"}}, 1),
    ],
)
async def test_a_call_costs_what_its_terms_do_and_no_more_than_was_reserved(
    model, options, fields, factor
):
    listed = {"openai": 1_000 * 2.5 + 100 * 15, "anthropic": 1_000 * 4 + 100 * 20}
    before, cost, after = await charged(model, reply(**fields), **options)
    assert cost == pytest.approx(listed[model.partition("/")[0]] / 1e6 * factor)
    assert cost <= after <= before


@pytest.mark.anyio
async def test_a_dearer_tier_that_is_not_listed_makes_the_price_unknown():
    before, cost, after = await charged("openai/gpt-5.4", reply(service_tier="ultrafast"))
    assert (before > 0, cost, after) == (True, None, None)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("usage", "dollars"),
    [
        ({"cost": 0.5}, 0.5),
        ({"cost": 0.5, "cost_details": {"upstream_inference_cost": 2}}, 0.5),
        ({"cost": 0.5, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, 2.5),
        *(({"cost": junk}, 0.0012) for junk in (0, -1, "free", 1e300)),
    ],
)
async def test_what_a_gateway_says_it_charged_is_counted_and_then_reserved(wire, usage, dollars):
    options = {"wire_format": wire, "price": Price(1, 2)}
    _, cost, after = await charged("openrouter/any/model", reply(more_usage=usage), **options)
    assert (cost, after) == pytest.approx((dollars, dollars))


def test_ollamas_cloud_is_not_free():
    assert llm_client("ollama/gpt-oss:120b-cloud").max_cost(1, 1) is None
    assert llm_client("ollama/gemma4:cloud").max_cost(1, 1) is None
    assert llm_client("ollama/gemma4", base_url="https://ollama.com").max_cost(1, 1) is None
    assert llm_client("ollama/cloud-expert:7b").max_cost(1, 1) == 0
