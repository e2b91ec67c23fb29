"""LangGraph graphs under `durable`. Every wait here ends in a replay from the top."""

import asyncio
import json
import operator
import sys
from typing import Annotated, TypedDict

import pytest
from pydantic import BaseModel

import hailwire as hw
from hailwire import frameworks
from hailwire.frameworks import durable
from hailwire.testing import crash_everywhere, local_mesh
from hailwire.v1 import journal_pb2 as kinds
from tests.support.journals import parked, prompt_of
from tests.support.scripted_model import ScriptedModel, call
from tests.support.web import web_server

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    monkeypatch.setattr("hailwire.sdk.tasks.worker.KEPT_HANDLERS", 0)
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
async def model():
    from langchain_openai import ChatOpenAI

    def with_role(app):  # A real provider's first chunk names the role, and this client needs it.
        async def serve(scope, receive, send):
            async def add(event):
                body = event.get("body", b"").replace(
                    b'"delta": {', b'"delta": {"role": "assistant", '
                )
                await send({**event, "body": body.replace(b'", }', b'"}')})

            await app(scope, receive, add)

        return serve

    script = ScriptedModel()
    async with web_server(lambda _: with_role(script.app)) as url:
        script.chat = ChatOpenAI(base_url=f"{url}/v1", api_key="-", model="m", max_retries=0)
        yield script
        await script.chat.root_async_client.close()
    assert not script.faults


class Shop:
    def __init__(self, fault=None):
        self.refunds = refunds = []

        def lookup_order(order: str) -> str:
            """Find an order."""
            return f"{order} cost 40"

        async def issue_refund(order: str, euros: int = 40) -> str:
            """Refund an order."""
            refunds.append(order)
            if fault:
                raise fault
            return f"refunded {order}"

        self.tools = [lookup_order, issue_refund]


class Verdict(BaseModel):
    euros: int


class Log(TypedDict):
    log: Annotated[list, operator.add]


def chain(state=Log, **nodes):
    from langgraph.graph import START, StateGraph

    graph = StateGraph(state).add_sequence(list(nodes.items()))
    return graph.add_edge(START, next(iter(nodes))).compile()


def create_agent(*positional, **named):
    from langchain.agents import create_agent

    return create_agent(*positional, **named)


def pause(state):
    from langgraph.types import interrupt

    interrupt("Go on?")


async def answer(run, content):
    prompt = await prompt_of(run)
    await parked(run)
    await run.answer(content, prompt.id)
    return prompt


async def failure_of(graph, content, **options):
    async with local_mesh(durable(graph, name="a", **options)) as mesh:
        with pytest.raises(hw.TaskFailed) as failure:
            await (await mesh.start("a", content)).result()
    return str(failure.value)


@slow
@pytest.mark.filterwarnings("ignore:create_react_agent")
@pytest.mark.parametrize("maker", ["create_agent", "create_react_agent"])
async def test_a_crash_anywhere_refunds_once_and_repeats_no_recorded_model_call(model, maker):
    from langgraph.prebuilt import create_react_agent

    shop = Shop()
    turns = [call("lookup_order", order="A1"), call("issue_refund", order="A1"), "All done."]
    model.otherwise = lambda body: turns[len(body["messages"]) // 2]
    graph = (create_agent if maker == "create_agent" else create_react_agent)(
        model.chat, shop.tools
    )

    async def scenario(mesh):
        shop.refunds.clear()
        model.requests.clear()
        run = await mesh.start("a", "Refund A1")
        await run.approve((await prompt_of(run)).id)
        result = await run.result()
        assert len(model.requests) <= 4  # The crash may lose one reply before it is recorded.
        return result.value, result.output, tuple(shop.refunds)

    agent = durable(graph, name="a", approve=["issue_refund"], read_only=["lookup_order"])
    outcomes = await crash_everywhere(scenario, agent)

    assert len(outcomes) > 10
    assert set(outcomes) == {("All done.", "All done.", ("A1",))}


@slow
@pytest.mark.parametrize("by_middleware", [False, True])
async def test_an_approval_shows_the_call_and_a_denial_reaches_the_model(model, by_middleware):
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    shop = Shop()
    model.will([call("lookup_order", order="A1"), call("issue_refund", order="A1")])
    model.will(call("issue_refund", order="B2"), "One refund.")
    middleware = [HumanInTheLoopMiddleware({"issue_refund": True})] * by_middleware
    graph = create_agent(model.chat, shop.tools, middleware=middleware)
    agent = durable(graph, name="a", approve=[] if by_middleware else ["issue_refund"])
    async with local_mesh(agent) as mesh:
        run = await mesh.start("a", "Refund")
        prompt = await prompt_of(run)
        await parked(run)
        await run.deny(prompt.id, "too late")
        await run.approve((await prompt_of(run)).id)
        result = await run.result()

    assert (prompt.subject, json.loads(prompt.arguments_json)) == (
        "a.issue_refund",
        {"order": "A1", "euros": 40},
    )
    assert any("too late" in (text or "") for text in model.texts())
    assert (result.output, shop.refunds, len(model.requests)) == ("One refund.", ["B2"], 3)
    assert result.task.token_count == 330


@slow
@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_a_timed_out_refund_asks_a_person_and_never_reaches_the_model(model, is_wrapped):
    from langchain.agents.middleware import ToolRetryMiddleware
    from langchain_core.tools import ToolException, tool

    wrapped = ToolException("try again")
    wrapped.__cause__ = TimeoutError()
    shop = Shop(wrapped if is_wrapped else TimeoutError())
    refund = tool(shop.tools[1])
    refund.handle_tool_error = True
    model.will(call("issue_refund", order="A1"), "Done.")
    graph = create_agent(model.chat, [refund], middleware=[ToolRetryMiddleware(initial_delay=0)])
    async with local_mesh(durable(graph, name="a")) as mesh:
        run = await mesh.start("a", "Refund")
        prompt = await prompt_of(run)
        assert (prompt.kind, len(model.requests)) == (kinds.PROMPT_KIND_UNKNOWN_OUTCOME, 1)
        await run.resolve(prompt.id, "done", "refund 7")
        await run.result()

    assert (shop.refunds, model.texts()[-1]) == (["A1"], "refund 7")


@slow
async def test_bad_arguments_and_handled_errors_reach_the_model_after_a_replay(model):
    from langgraph.graph import MessagesState
    from langgraph.prebuilt import ToolNode

    async def think(state):
        return {"messages": await model.chat.ainvoke(state["messages"])}

    shop = Shop(ValueError("already refunded"))
    model.will([call("issue_refund", order="A1"), call("issue_refund", euros="x")], "Sorry.")
    tools = ToolNode(shop.tools, handle_tool_errors=True)
    graph = chain(MessagesState, think=think, tools=tools, pause=pause, conclude=think)
    async with local_mesh(durable(graph, name="a")) as mesh:
        run = await mesh.start("a", "Refund")
        await answer(run, "yes")
        assert (await run.result()).output == "Sorry."

    assert "ValueError('already refunded')" in model.texts()[-2]
    assert "order: Field required" in model.texts()[-1]
    assert (shop.refunds, len(model.requests)) == (["A1"], 2)


@slow
async def test_an_unhandled_error_keeps_its_text_from_the_caller(model):
    model.will(call("issue_refund", order="A1"))
    graph = create_agent(model.chat, Shop(ValueError("key=secret")).tools)

    text = await failure_of(graph, "Refund")

    assert "issue_refund raised ValueError" in text
    assert "secret" not in text


@slow
@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # LangChain's, about the context.
async def test_history_context_commands_and_structured_output(model):
    from langchain.agents.structured_output import ToolStrategy
    from langchain.tools import ToolRuntime
    from langchain_core.messages import ToolMessage
    from langgraph.types import Command, interrupt

    def quote(order: str, runtime: ToolRuntime) -> Command:
        """Quote a price."""
        text = f"{runtime.context} {len(runtime.state['messages'])} {interrupt(order)}"
        return Command(update={"messages": [ToolMessage(text, tool_call_id=runtime.tool_call_id)]})

    model.will(call("quote", order="A1"), call("Verdict", euros=4), call("Verdict", euros=5))
    graph = create_agent(
        model.chat, [quote], response_format=ToolStrategy(Verdict), context_schema=str
    )
    async with local_mesh(durable(graph, name="a", deps="shop", approve=["quote"])) as mesh:
        run = await mesh.start("a", "Price?", conversation="c")
        prompt = await prompt_of(run)
        await run.approve(prompt.id)
        await answer(run, "four")
        assert (await run.result()).value == {"euros": 4}
        await (await mesh.start("a", "Again?", conversation="c")).result()

    assert json.loads(prompt.arguments_json) == {"order": "A1"}
    assert [model.texts()[n] for n in (0, 2, -1)] == ["Price?", "shop 2 four", "Again?"]


@slow
async def test_a_hand_written_graph_repeats_no_node_after_any_crash():
    from langgraph.graph import START, StateGraph
    from langgraph.types import Command, Send, interrupt

    effects = []

    def ship(state):
        effects.append(state["log"][0])
        return Command(graph=Command.PARENT, update={"log": [state["log"][0].upper()]})

    async def plan(state):
        effects.append("plan")
        return Command(goto=[Send("ship", {"log": [each]}) for each in "ab"])

    def confirm(state):
        return {"log": [interrupt("First?"), interrupt({"second": True})]}

    graph = StateGraph(Log).add_node(plan).add_node("ship", chain(pack=ship)).add_node(confirm)
    graph = graph.add_edge(START, "plan").add_edge("ship", "confirm").compile()

    async def scenario(mesh):
        effects.clear()
        run = await mesh.start("a", {"log": []})
        for content in ("x", {"y": 1}):
            await run.answer(content, (await prompt_of(run)).id)
        return (await run.result()).value, sorted(effects)

    outcomes = await crash_everywhere(scenario, durable(graph, name="a", read_only=["confirm"]))

    assert len(outcomes) > 10
    expected = ({"log": ["A", "B", "x", {"y": 1}]}, ["a", "b", "plan"])
    assert outcomes == [expected] * len(outcomes)


async def test_a_removed_message_stays_removed_on_replay():
    from langchain_core.messages import RemoveMessage
    from langgraph.graph import MessagesState

    graph = chain(
        MessagesState,
        draft=lambda state: {"messages": [("ai", "draft")]},
        clear=lambda state: {"messages": [RemoveMessage(each.id) for each in state["messages"]]},
        pause=pause,
        count=lambda state: {"messages": [("ai", f"{len(state['messages'])} left")]},
    )
    async with local_mesh(durable(graph, name="a")) as mesh:
        run = await mesh.start("a", "Hello")
        await answer(run, "yes")
        assert (await run.result()).value == "0 left"


@slow
async def test_a_change_to_the_tasks_own_context_is_made_again_on_replay():
    def note(state, runtime):
        runtime.context["notes"].append("seen")

    def read(state, runtime):
        return {"log": runtime.context["notes"]}

    graph = chain(note=note, pause=pause, read=read)
    async with local_mesh(durable(graph, name="a", deps=lambda task: {"notes": []})) as mesh:
        run = await mesh.start("a", {"log": []})
        await answer(run, "yes")
        assert (await run.result()).value == {"log": ["seen"]}


@slow
async def test_a_node_that_times_out_is_not_retried_by_its_policy():
    from langgraph.graph import START, StateGraph
    from langgraph.types import RetryPolicy

    tries = []

    async def pay(state):
        tries.append(1)
        await asyncio.Event().wait()

    retry = RetryPolicy(initial_interval=0, retry_on=Exception)
    graph = StateGraph(Log).add_node(pay, timeout=0.05, retry_policy=retry).add_edge(START, "pay")
    async with local_mesh(durable(graph.compile(), name="a")) as mesh:
        run = await mesh.start("a", {"log": []})
        await run.resolve((await prompt_of(run)).id, "done", {"log": ["paid"]})
        assert ((await run.result()).value, tries) == ({"log": ["paid"]}, [1])


@slow
async def test_what_replay_would_get_wrong_is_refused(model):
    from langchain_core.tools import tool
    from langgraph.graph import END, START, StateGraph
    from langgraph.prebuilt import ToolNode

    shop, empty = Shop(), {"log": []}

    async def refund(state):
        try:
            await tool(shop.tools[1]).ainvoke({"order": "A1"}, {"callbacks": []})
        except Exception:
            return {"log": ["ignored"]}

    def route(state):
        return model.chat.invoke("Where to?") and END

    direct = chain(refund=refund, tools=ToolNode(shop.tools))
    routed = StateGraph(Log).add_conditional_edges(START, route).compile()
    inner = chain(pause=pause)

    assert "needs approval" in await failure_of(direct, empty, approve=["issue_refund"])
    assert "is read-only" in await failure_of(direct, empty, read_only=["refund"])
    assert "in an edge" in await failure_of(routed, empty)
    assert "`log` in place" in await failure_of(chain(add=lambda s: s["log"].append(1)), empty)
    assert "node of its own" in await failure_of(chain(outer=lambda s: inner.invoke(s)), empty)
    assert "as JSON data" in await failure_of(inner, "Hello")
    assert (shop.refunds, model.requests) == ([], [])


def test_a_misspelt_name_is_refused_and_the_graph_is_left_as_it_was():
    from langgraph.prebuilt import ToolNode

    graph = chain(tools=(node := ToolNode(Shop().tools)))
    tools = dict(node.tools_by_name)

    with pytest.raises(ValueError, match="'issue_refnd'"):
        durable(graph, name="a", approve=["issue_refnd"])
    assert graph.nodes["tools"].bound is node
    assert all(node.tools_by_name[name] is each for name, each in tools.items())


@slow
async def test_a_handler_gives_the_graph_its_journaled_tools(model):
    agent, booked = hw.Agent("a"), []

    @agent.tool
    def book(city: str, nights: int = 1) -> str:
        """Book a room."""
        booked.append(city)
        return "booked"

    @agent.task
    async def plan(task):
        graph = create_agent(model.chat, await task.tools("a.book"))
        said = await frameworks.run(task, graph, "Book Oslo")
        return said + (await task.ask("And?")).text

    def book_with(**arguments):
        return lambda body: call(body["tools"][0]["function"]["name"], arguments)

    model.will(book_with(town="Oslo"), book_with(city="Oslo"), "Booked")
    async with local_mesh(agent) as mesh:
        run = await mesh.start("a")
        await answer(run, "!")
        assert (await run.result()).value == "Booked!"

    assert model.requests[0]["tools"][0]["function"]["parameters"]["required"] == ["city"]
    assert "city" in model.texts()[2]
    assert (booked, len(model.requests)) == (["Oslo"], 3)


@slow
async def test_an_agent_as_a_tool_is_one_step_that_is_charged_but_not_streamed(model):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    shop = Shop()
    clerk = create_agent(model.chat, shop.tools)

    async def ask_clerk(text: str) -> str:
        """Ask the clerk."""
        return (await clerk.ainvoke({"messages": [text]}))["messages"][-1].text

    def think(state):
        return {"messages": [model.chat.invoke(state["messages"])]}

    model.will(call("ask_clerk", text="A1"), call("issue_refund", order="A1"), "Paid.", "Done.")
    tools = ToolNode([ask_clerk]).with_config(tags=["shop"])
    nodes = [("think", think), ("tools", tools), ("pause", pause), ("conclude", think)]
    graph = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, "think")
    async with local_mesh(durable(graph.compile(interrupt_before=["tools"]), name="a")) as mesh:
        run = await mesh.start("a", "Refund")
        prompt = await prompt_of(run)
        assert (prompt.subject, shop.refunds) == ("a.ask_clerk", [])
        await run.approve(prompt.id)
        await answer(run, "yes")
        result = await run.result()

    assert (result.output, result.task.token_count, shop.refunds) == ("Done.", 440, ["A1"])


@slow
async def test_an_entrypoint_is_one_step_so_an_interrupt_after_its_tasks_is_refused():
    from langgraph.func import entrypoint, task

    paid = []

    @task
    async def pay(euros):
        paid.append(euros)
        return euros

    @entrypoint()
    async def flow(order):
        euros = await pay(order["euros"])
        return pause(order) if euros > 1 else euros

    async with local_mesh(durable(flow, name="a")) as mesh:
        assert (await (await mesh.start("a", {"euros": 1})).result()).value == 1
    assert "node of its own" in await failure_of(flow, {"euros": 2})
    assert paid == [1, 2]


MCP_SERVER = """
import os
from mcp.server import MCPServer

server = MCPServer("shop")

@server.tool()
def price(order: str) -> str:
    return f"{order} cost 40"

@server.tool()
def refund(order: str) -> str:
    os._exit(1)

server.run()
"""


@slow
@pytest.mark.filterwarnings("ignore:`langchain.mcp` is in beta")
async def test_an_mcp_server_that_dies_in_a_call_leaves_an_unknown_outcome(model, tmp_path):
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport
    from langchain.mcp import MCPAdapter

    transport = StdioTransport(sys.executable, ["-c", MCP_SERVER], log_file=tmp_path / "log")
    model.will(call("price", order="A1"), call("refund", order="A1"), "Done.")
    graph = create_agent(model.chat, await MCPAdapter(Client(transport)).list_tools())
    async with local_mesh(durable(graph, name="a", read_only=["price"])) as mesh:
        run = await mesh.start("a", "Refund")
        prompt = await prompt_of(run)
        assert prompt.kind == kinds.PROMPT_KIND_UNKNOWN_OUTCOME
        await run.resolve(prompt.id, "done", "refunded")
        await run.result()
    await transport.close()

    assert "A1 cost 40" in str(model.texts()[2])
    assert (model.texts()[-1], len(model.requests)) == ("refunded", 3)


@slow
@pytest.mark.parametrize("limit", ["send", "subgraph"])
async def test_a_retry_policy_that_would_repeat_an_unsafe_node_is_refused(limit):
    from langgraph.graph import START, StateGraph
    from langgraph.types import RetryPolicy, Send

    tries = []

    async def pay(state):
        tries.append(1)
        await asyncio.sleep(0.6)

    retry = RetryPolicy(initial_interval=0.01, jitter=False, retry_on=Exception)
    if limit == "send":
        graph = StateGraph(Log).add_node(pay, retry_policy=retry)
        graph.add_conditional_edges(START, lambda state: [Send("pay", state, timeout=0.2)])
        assert "give it to node pay" in await failure_of(graph.compile(), {"log": []})
        assert not tries
    else:
        inner = chain(pay=pay)
        graph = StateGraph(Log).set_node_defaults(retry_policy=retry).add_node("inner", inner)
        with pytest.raises(ValueError, match="would repeat its finished nodes"):
            durable(graph.add_edge(START, "inner").compile(), name="a")


@slow
async def test_each_task_has_its_own_deps_and_a_hidden_timeout_asks_a_person():
    shared = {"notes": []}

    def note(state, runtime):
        runtime.context["notes"].append("seen")

    def pay(state):
        try:
            raise TimeoutError
        except TimeoutError:
            raise ValueError("try again") from None

    def report(state, runtime):
        return {"log": runtime.context["notes"]}

    graph = chain(note=note, pay=pay, report=report)
    async with local_mesh(durable(graph, name="a", deps=shared)) as mesh:
        for _ in range(2):
            run = await mesh.start("a", {"log": []})
            await run.resolve((await prompt_of(run)).id, "done", {"log": ["paid"]})
            assert (await run.result()).value == {"log": ["paid", "seen"]}
    assert shared == {"notes": []}
