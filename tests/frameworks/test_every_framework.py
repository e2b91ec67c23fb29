"""What must hold in all four frameworks, each through its real OpenAI client."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Thread

import pytest

from hailwire import Agent
from hailwire.frameworks import conversation, durable, run
from hailwire.rpc.errors import InvalidArgument
from hailwire.sdk.tasks import worker
from hailwire.testing import local_mesh
from hailwire.v1 import journal_pb2 as kinds
from tests.support.scripted_model import ScriptedModel, call, refusal
from tests.support.web import web_server

pytestmark = pytest.mark.slow

PROMPT = "Be kind."


def pydantic_ai_agent(url, tools):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("m", provider=OpenAIProvider(url, "key"))
    return Agent(model, system_prompt=PROMPT, tools=tools)


def openai_agent(url, tools):
    import agents
    from openai import AsyncOpenAI

    agents.set_trace_processors([])
    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=url, api_key="key"))
    tools = [agents.function_tool(each) for each in tools]
    return agents.Agent(name="s", instructions=PROMPT, model=model, tools=tools)


def langgraph_agent(url, tools):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=url, api_key="key", model="m", streaming=True)
    return create_agent(model, tools, system_prompt=PROMPT)


def adk_agent(url, tools):
    from google.adk.agents import LlmAgent
    from google.adk.integrations.openai import OpenAILlm

    model = OpenAILlm(model="m", base_url=url, api_key="key")
    return LlmAgent(name="s", instruction=PROMPT, model=model, tools=tools)


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture(params=[pydantic_ai_agent, openai_agent, langgraph_agent, adk_agent])
async def model(request, monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    monkeypatch.setattr(worker, "KEPT_HANDLERS", 0)
    script = ScriptedModel()
    async with web_server(lambda _: script.app) as url:
        script.texts = lambda: [each.get("content") for each in script.requests[-1]["messages"]]
        script.agent = lambda *tools: request.param(f"{url}/v1", list(tools))
        script.durable = lambda *tools, **more: durable(script.agent(*tools), name="s", **more)
        yield script
    assert not script.faults


@pytest.fixture
def deploy(model):
    """Serves the agent, and gives a function that changes its code for all later replays."""
    served, code = Agent("s", ""), {}

    @served.task(name="run")
    async def handle(task):
        return await run(task, code["agent"], **code["options"])

    def deploy(*tools, **options):
        code.update(agent=model.agent(*tools), options=options)
        return served

    return deploy


class Shop:
    def __init__(self):
        self.done = done = []

        async def refund(order: str, cents: int = 500) -> dict:
            """Pays back."""
            if order == "slow":
                raise TimeoutError
            done.append(order)
            return {"receipt": f"R-{order}"}

        async def lookup(order: str) -> str:
            """Finds an order."""
            done.append("lookup")
            return "found"

        self.tools = refund, lookup


async def parked(started):
    """Gives the open prompt, once the handler has left memory."""
    task = await started.wait()
    assert task.prompts, task.error.message
    is_asked = False
    async for update in started:
        is_asked |= update.entry.prompt.id == task.prompts[0].id
        if is_asked and update.entry.kind == kinds.ENTRY_KIND_PARKED:
            return task.prompts[0]
    raise AssertionError("it did not park")


@pytest.mark.parametrize("keyword", ["aprove", "needs_approval"])
async def test_an_unknown_keyword_is_refused_at_once(model, keyword):
    agent, wrong = model.agent(*Shop().tools), {keyword: ["refund"]}
    with pytest.raises(TypeError, match=f"'{keyword}'.*did you mean 'approve'"):
        durable(agent, name="s", **wrong)
    with pytest.raises(TypeError, match="did you mean 'approve'"):
        await run(None, agent, **wrong)


async def test_a_failed_turn_stays_in_its_conversation_with_what_it_did(model):
    model.will(call("refund", order="A1"))
    model.otherwise = refusal(401, "no")
    async with local_mesh(model.durable(*Shop().tools)) as mesh:
        first = await mesh.start("s", "Refund A1", conversation="c")
        assert (await first.wait()).HasField("error")
        model.otherwise = "ok"
        await (await mesh.start("s", "Try again", conversation="c")).result()
        seen = model.texts()
        await first.delete()
        await (await mesh.start("s", "Thanks", conversation="c")).result()

    _, request, report, again = seen
    assert (request, again) == ("Refund A1", "Try again")
    assert "ended as failed" in report
    assert all(each in report for each in ('refund {"order":"A1"}: ran', "R-A1"))
    assert model.texts()[1:] == [*seen[1:], "ok", "Thanks"]


async def test_a_run_inside_a_tool_inherits_the_outer_approve_list(model):
    shop, served = Shop(), Agent("s", "")

    @served.task(name="run")
    async def handle(task):
        async def delegate() -> str:
            """Asks the clerk."""
            return await run(task, model.agent(*shop.tools), "Refund A1")

        return await run(task, model.agent(delegate, *shop.tools), approve="refund")

    model.will(call("delegate"), call("refund", order="A1"))
    model.otherwise = "ok"
    async with local_mesh(served) as mesh:
        await (await mesh.start("s", "Go")).wait()

    assert len(model.requests) >= 2
    assert not shop.done


async def drain(events):
    async for _ in events:
        pass


async def run_directly(agent):
    """As the agent's own framework would, with no task. The scripted model only streams."""
    if hasattr(agent, "ainvoke"):
        await agent.ainvoke({"messages": [("user", "Go")]})
    elif hasattr(agent, "run_sync"):
        await agent.run("Go", event_stream_handler=lambda _, events: drain(events))
    elif hasattr(agent, "as_tool"):
        from agents import Runner

        await drain(Runner.run_streamed(agent, "Go").stream_events())
    else:
        from google.adk.agents.run_config import RunConfig, StreamingMode
        from google.adk.runners import InMemoryRunner

        config = RunConfig(streaming_mode=StreamingMode.SSE)
        await InMemoryRunner(agent).run_debug("Go", run_config=config, quiet=True)


@pytest.mark.parametrize("way", ["thread", "pool"])
async def test_an_agent_in_a_plain_thread_cannot_call_a_tool_that_needs_approval(model, way):
    shop = Shop()

    def ask_clerk():
        with suppress(Exception):
            asyncio.run(run_directly(model.agent(*shop.tools)))

    async def delegate() -> str:
        """Asks the clerk."""
        if way == "pool":
            await asyncio.wrap_future(pool.submit(ask_clerk))
        else:
            (thread := Thread(target=ask_clerk)).start()
            await asyncio.to_thread(thread.join)
        return "asked"

    model.will(call("delegate"), call("lookup", order="A1"), call("refund", order="A1"))
    model.otherwise = "ok"
    with ThreadPoolExecutor(1) as pool:
        async with local_mesh(model.durable(delegate, *shop.tools, approve="refund")) as mesh:
            task = await (await mesh.start("s", "Go")).wait()
        assert shop.done == ["lookup"]
        assert "refund needs approval" in task.error.message

        model.will(call("refund", order="B2"))
        await asyncio.wrap_future(pool.submit(ask_clerk))
        assert shop.done == ["lookup", "B2"]  # The pool's later work is no part of the task.


async def test_a_turn_too_large_to_keep_whole_still_shows_its_effects(model, monkeypatch):
    monkeypatch.setattr(conversation, "MAX_DETAIL_BYTES", 100)
    model.will(call("refund", order="A1"), "Done.")
    model.otherwise = "ok"
    async with local_mesh(model.durable(*Shop().tools)) as mesh:
        await (await mesh.start("s", "Refund A1", conversation="c")).result()
        await (await mesh.start("s", "Did it work?", conversation="c")).result()

    _, request, answer, _ = model.texts()
    assert request == "Refund A1"
    assert all(each in answer for each in ('refund {"order":"A1"}: ran', "R-A1", "Done."))


async def test_a_cancelled_turn_shows_its_unknown_outcome(model):
    model.will(call("refund", order="slow"))
    async with local_mesh(model.durable(*Shop().tools)) as mesh:
        await (first := await mesh.start("s", "Refund", conversation="c")).wait()
        await first.cancel()
        await first.wait()
        await (await mesh.start("s", "Again", conversation="c")).result()

    assert all(each in model.texts()[2] for each in ("cancel", '"slow"', "outcome is unknown"))


async def test_a_waiting_turn_is_seen_alike_on_replay_and_its_answer_keeps_its_place(model):
    model.will(call("refund", order="A1"), call("refund", order="B2"), "one", "two")
    async with local_mesh(model.durable(*Shop().tools, approve=["refund"])) as mesh:
        for_first = await parked(first := await mesh.start("s", "First", conversation="c"))
        for_second = await parked(second := await mesh.start("s", "Second", conversation="c"))
        seen = model.texts()
        await first.approve(for_first.id)
        await first.result()
        await second.approve(for_second.id)
        await second.result()
        assert model.texts()[:4] == seen
        await (await mesh.start("s", "Third", conversation="c")).result()

    assert "waits for approval" in seen[2]
    said = [each for each in model.texts()[1:] if each and "receipt" not in each]
    assert said == ["First", "one", "Second", "two", "Third"]


@pytest.mark.parametrize("had_default", [False, True])
async def test_an_approval_does_not_cover_a_default_that_was_added_later(
    model, deploy, had_default
):
    paid = []

    async def bare(order: str) -> str:
        """Pays back."""

    async def refund(order: str, cents: int = 500, amount: int = 999) -> str:
        """Pays back."""
        paid.append(amount)

    bare.__name__ = "refund"
    model.will(call("refund", order="A1"))
    old = Shop().tools[0] if had_default else bare
    async with local_mesh(deploy(old, approve=["refund"])) as mesh:
        prompt = await parked(started := await mesh.start("s", "Go"))
        deploy(refund, approve=["refund"])
        await started.approve(prompt.id)
        assert [each.kind for each in (await started.wait()).prompts] == [
            kinds.PROMPT_KIND_CHANGED_CODE
        ]

    assert json.loads(prompt.arguments_json).get("cents") == (500 if had_default else None)
    assert not paid


@pytest.mark.parametrize("was_read_only", [False, True])
async def test_recorded_calls_keep_their_decisions_when_the_lists_change(
    model, deploy, was_read_only
):
    shop = Shop()
    model.will(*[call("lookup", order="A1"), call("refund", order="A1")] * 2, "done")
    agent = deploy(*shop.tools, approve=["refund"], read_only=["lookup"] * was_read_only)
    async with local_mesh(agent) as mesh:
        prompt = await parked(started := await mesh.start("s", "Go"))
        deploy(*shop.tools, approve=["lookup"], read_only=["lookup"] * (not was_read_only))
        await started.deny(prompt.id, "no")
        prompt = await parked(started)
        assert (prompt.subject, shop.done) == ("s.lookup", ["lookup"])
        await started.approve(prompt.id)
        assert not (await started.wait()).prompts

    assert shop.done == ["lookup", "lookup", "A1"]


@pytest.mark.parametrize(("how", "told"), [("done", "by hand"), ("fail", "had no effect")])
async def test_what_a_person_finds_is_checked_and_reaches_the_model(model, how, told):
    model.will(call("refund", order="slow"), "ok")
    async with local_mesh(model.durable(*Shop().tools)) as mesh:
        (prompt,) = (await (started := await mesh.start("s", "Go")).wait()).prompts
        with pytest.raises(InvalidArgument):
            await started.resolve(prompt.id, "done")
        await started.resolve(prompt.id, how, {"receipt": "by hand"})
        assert (await started.result()).value == "ok"

    assert told in model.texts()[-1]
