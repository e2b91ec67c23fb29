"""What model calls cost, and the budgets in money."""

import asyncio
from decimal import Decimal

import genai_prices
import pytest

from hailwire.money import total_cost
from hailwire.rpc.model_errors import BudgetSpent
from hailwire.server import backups
from hailwire.services.models.prices import PriceList
from hailwire.services.models.providers import Model
from hailwire.settings import Behaviour, SetupError, load_settings
from hailwire.v1.model_pb2 import DailyUsage, Usage
from tests.support.calls import ask
from tests.support.installation import Installation
from tests.support.scripted_model import chunk, stream

# A scripted answer takes 100 tokens in and 10 out, which comes to 0.3 dollars.
DEAR = {"usual": Behaviour(prices={"input": 2000, "output": 10_000})}
USED = Usage(input_tokens=9000, cached_tokens=5000, cache_write_tokens=1000, output_tokens=700)


async def usage_of_a_call(mesh):
    said = await ask(mesh, "ModelService/Chat", messages=[{"role": "user", "text": "hi"}])
    return said[-1].reply.usage


async def cost_of(provider, model_id, endpoint="", key="", usage=USED, **table):
    model = Model(model_id, provider, endpoint, key, Behaviour(**table), 1)
    price = await PriceList().price_of(model)
    return price and price(usage)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("provider", "seller", "model_id", "endpoint"),
    [
        ("anthropic", "anthropic", "claude-sonnet-5-6", ""),
        ("gemini", "google", "gemini-3.8-flash", ""),
        ("bedrock", "aws", "global.anthropic.claude-sonnet-5-6", ""),
        ("compatible", "groq", "openai/gpt-oss-120b", "https://api.groq.com/openai/v1"),
    ],
)
async def test_a_hosted_model_costs_its_list_price(provider, seller, model_id, endpoint):
    counts = genai_prices.Usage(
        input_tokens=9000, cache_read_tokens=5000, cache_write_tokens=1000, output_tokens=700
    )
    listed = genai_prices.calc_price(counts, model_id, provider_id=seller).total_price

    assert await cost_of(provider, model_id, endpoint) == pytest.approx(int(listed * 10**6), abs=1)
    assert await cost_of(
        provider, model_id, endpoint, usage=Usage(input_tokens=9, cached_tokens=99)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "cost"),
    [
        (("ollama", "qwen3", "http://gpu:11434/v1"), 0),
        (("compatible", "qwen3", "http://localhost:8080/v1"), 0),
        (("ollama", "gpt-oss:120b-cloud", "http://localhost:11434/v1"), None),
        (("compatible", "gpt-6.2-sol", "http://localhost:4000/v1", "a gateway's key"), None),
        (("compatible", "qwen3", "https://models.example/v1"), None),
        (("azure", "my-deployment"), None),
    ],
)
async def test_only_a_local_model_is_free(model, cost):
    assert await cost_of(*model) == cost


async def test_a_table_prices_each_kind_of_token():
    prices = {"input": 2, "output": 10, "cached": 0}

    assert await cost_of("anthropic", "claude-sonnet-5-6", prices=prices) == 4000 * 2 + 700 * 10


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
async def test_budgets_in_money_hold_through_a_restart(unstarted):
    unstarted.set(models=DEAR, llm_space_daily_usd=Decimal("0.5"), llm_daily_usd=Decimal("0.9"))
    mesh = await (await unstarted.start()).connect()
    for _ in range(2):
        assert (await usage_of_a_call(mesh.space("ada"))).cost_micro_usd == 300_000

    await unstarted.restart()

    found = await ask(mesh.space("ada"), "ModelService/GetUsage")
    assert (total_cost(found.days), found.daily_cost_limit_micro_usd) == ("$0.60", 500_000)
    with pytest.raises(BudgetSpent, match=r"\$0.50 for today.*llm_space_daily_usd"):
        await usage_of_a_call(mesh.space("ada"))
    await usage_of_a_call(mesh)
    with pytest.raises(BudgetSpent, match="llm_daily_usd"):
        await usage_of_a_call(mesh)


@pytest.mark.slow
async def test_a_budget_in_money_refuses_a_model_with_no_price(unstarted, model):
    mesh = await (await unstarted.set(llm_daily_usd=Decimal(5)).start()).connect()

    with pytest.raises(BudgetSpent, match=r'no known price.*\[models."usual"\]'):
        await usage_of_a_call(mesh)
    assert model.requests == []


@pytest.mark.slow
async def test_an_unknown_price_is_never_shown_as_zero(unstarted):
    mesh = await (await unstarted.start()).connect()

    assert not (await usage_of_a_call(mesh)).HasField("cost_micro_usd")
    [day] = (await ask(mesh, "ModelService/GetUsage")).days
    assert (day.usage.HasField("cost_micro_usd"), total_cost([day])) == (False, "unknown")
    metrics = (await ask(mesh, "MetricsService/GetMetrics")).text
    assert 'hailwire_tokens_total{kind="unpriced",model="usual"} 110' in metrics
    assert "hailwire_model_cost_usd_total{" not in metrics

    await unstarted.set(models=DEAR).restart()
    await usage_of_a_call(mesh)

    assert total_cost((await ask(mesh, "ModelService/GetUsage")).days) == "$0.30 + unknown"
    metrics = (await ask(mesh, "MetricsService/GetMetrics")).text
    assert 'hailwire_model_cost_usd_total{model="usual"} 0.3' in metrics


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
async def test_a_reported_cost_wins_and_a_backup_carries_it(unstarted, model, database, tmp_path):
    mesh = await (
        await unstarted.set(
            llm_provider="openrouter", llm_model_id="maker/usual", models=DEAR
        ).start()
    ).connect()
    reported = {
        "prompt_tokens": 100,
        "completion_tokens": 10,
        "total_tokens": 110,
        "cost": 0.0042,
        "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
        "completion_tokens_details": {"reasoning_tokens": 7},
    }
    model.will(stream(chunk(content="Hi"), chunk("stop") | {"usage": reported}))
    await usage_of_a_call(mesh)
    [day] = (await ask(mesh, "ModelService/GetUsage")).days
    used = day.usage
    assert (used.cost_micro_usd, used.cache_write_tokens, used.reasoning_tokens) == (4200, 30, 7)

    await asyncio.to_thread(backups.back_up, unstarted.settings, tmp_path / "backup")

    async with Installation(tmp_path / "new", database=database) as new:
        await asyncio.to_thread(backups.restore, tmp_path / "backup", new.settings)
        copy = await (await new.start()).connect(unstarted.key)
        assert list((await ask(copy, "ModelService/GetUsage")).days) == [day]


@pytest.mark.parametrize(
    ("micro_usd", "shown"),
    [(0, "$0.00"), (3, "$0.000003"), (4200, "$0.0042"), (1_234_567_890, "$1,234.57")],
)
def test_a_small_cost_does_not_look_like_none(micro_usd, shown):
    assert total_cost([DailyUsage(usage=Usage(cost_micro_usd=micro_usd))]) == shown


@pytest.mark.parametrize("amount", ["0", "-1", "nan", "$5"])
def test_a_budget_must_be_a_positive_number(amount, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLM_DAILY_USD", amount)

    with pytest.raises(SetupError, match="LLM_DAILY_USD"):
        load_settings()


@pytest.mark.slow
async def test_another_tier_does_not_hide_a_missing_price(unstarted, model):
    unstarted.set(llm_daily_usd=Decimal(5), llm_high_model_id="big", models={"big": DEAR["usual"]})
    mesh = await (await unstarted.start()).connect()

    with pytest.raises(BudgetSpent, match="usual has no known price"):
        await usage_of_a_call(mesh)
    assert model.requests == []


@pytest.mark.slow
@pytest.mark.parametrize(("is_byok", "cost"), [(True, 210_000), (False, 10_000)])
async def test_what_openrouter_spends_on_the_owners_own_key_counts(unstarted, model, is_byok, cost):
    unstarted.set(llm_provider="openrouter", llm_model_id="maker/usual")
    mesh = await (await unstarted.start()).connect()
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.01, "is_byok": is_byok}
    usage["cost_details"] = {"upstream_inference_cost": 0.2}
    model.will(stream(chunk("stop", content="ok") | {"usage": usage}))

    assert (await usage_of_a_call(mesh)).cost_micro_usd == cost
