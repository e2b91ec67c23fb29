"""The OpenRouter account, as a tool.

The stand-in follows openrouter.ai/docs/api/api-reference: api-keys/get-current-key, and
credits/get-credits, which needs a management key.
"""

import pytest
from starlette.responses import JSONResponse

import hailwire as hw
from hailwire.rpc.model_errors import KeyRefused
from hailwire.services.keys.service import AGENT_GRANTS
from tests.support.calls import ask
from tests.support.chats import chat
from tests.support.scripted_model import call, refusal

pytestmark = pytest.mark.slow
TOOL = "get_provider_account"
KEY = {
    "label": "sk-or-v1-au7...890",
    "limit": None,
    "limit_remaining": None,
    "usage": 25.5,
    "usage_daily": 0,
    "usage_weekly": 4.25,
    "usage_monthly": 9,
    "is_management_key": False,
}


@pytest.fixture
def openrouter(unstarted, model):
    async def answer(request):
        key = request.headers["authorization"].removeprefix("Bearer ")
        if key not in ("sk-Zugzwang", "manager"):
            return refusal(401, "Missing Authentication header", 401)
        if request.url.path == "/v1/key":
            return JSONResponse({"data": KEY})
        if key != "manager":
            return refusal(403, "Only management keys can perform this operation", 403)
        return JSONResponse({"data": {"total_credits": 100.5, "total_usage": 25.75}})

    for path in "/v1/key", "/v1/credits":
        model.app.add_route(path, answer)
    return unstarted.set(llm_provider="openrouter", llm_model_id="maker/usual")


async def test_the_owners_assistant_reads_the_account(openrouter, model):
    await openrouter.set(llm_management_key="manager").start()
    model.will(call(TOOL))

    await chat(openrouter.server.mesh, "How much is left?")

    assert TOOL in model.tools(0)
    assert "74.75" in model.texts()[-1]
    assert "sk-or" not in model.texts()[-1]


async def test_the_usual_key_gives_spending_but_no_credits(openrouter):
    await openrouter.start()

    account = await ask(openrouter.server.mesh, "AccountService/GetAccount")

    assert (account.spent_this_week_usd, account.HasField("spent_today_usd")) == (4.25, True)
    assert not account.HasField("credits_remaining_usd")
    assert not account.HasField("key_limit_usd")
    assert "LLM_MANAGEMENT_KEY" in account.note


async def test_a_refused_key_is_named(openrouter):
    await openrouter.set(llm_api_key="old").start()

    with pytest.raises(KeyRefused, match="OPENROUTER_API_KEY"):
        await ask(openrouter.server.mesh, "AccountService/GetAccount")


async def test_an_agents_key_does_not_reach_it(openrouter, model):
    await openrouter.start()
    mesh = await openrouter.connect_as(AGENT_GRANTS)

    await chat(mesh, "How much is left?")

    assert TOOL not in model.tools(0)
    with pytest.raises(hw.PermissionDenied):
        await mesh.call(TOOL)


async def test_another_provider_has_no_such_tool(hailwire):
    assert TOOL not in [tool.name for tool in await hailwire.server.mesh.tools()]
    with pytest.raises(hw.FailedPrecondition, match="only OpenRouter"):
        await ask(hailwire.server.mesh, "AccountService/GetAccount")
