"""A LangGraph agent made durable by hand, with `task.tools()` and a step for each model call."""

import os
from pathlib import Path
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, convert_to_openai_messages
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import SecretStr

from hailwire import Agent, Effect, InvalidArgument, PermissionDenied, Task

agent = Agent("travel", description="Books hotels.")
model = ChatOpenAI(
    base_url=os.environ["LLM_ENDPOINT"],
    api_key=SecretStr(os.environ["LLM_API_KEY"]),
    model=os.environ["LLM_MODEL_ID"],
)


@agent.tool
def book_hotel(city: str, nights: int = 1) -> str:
    """Book a hotel room."""
    with Path("bookings.log").open("a", encoding="utf-8") as log:
        print(city, file=log)
    return f"Booked {nights} night(s) in {city}."


def tell_model(error: InvalidArgument | PermissionDenied) -> str:
    """Only these. A model that was told of an OutcomeUnknown might simply book again."""
    return str(error)


@agent.task
async def plan(task: Task) -> str:
    """Book the hotels for a trip."""
    tools = [
        StructuredTool(
            name=tool.__name__,
            description=tool.__doc__ or "",
            args_schema=vars(tool)["schema"],
            coroutine=tool,
        )
        for tool in await task.tools("travel.book_hotel")
    ]

    async def ask_model(messages: list[dict[str, Any]]) -> dict[str, Any]:
        reply = await model.bind_tools(tools).ainvoke(messages)
        if reply.usage_metadata:
            await task.charge(reply.usage_metadata["total_tokens"])
        return {"content": reply.content, "tool_calls": reply.tool_calls}

    async def think(state: MessagesState) -> MessagesState:
        # A step's arguments must be the same on replay, and this drops LangGraph's random ids.
        messages = convert_to_openai_messages(state["messages"])
        reply = await task.step("model", ask_model, messages, effect=Effect.READ_ONLY)
        return {"messages": [AIMessage(**reply)]}

    graph = StateGraph(MessagesState)
    graph.add_node("think", think)
    graph.add_node("tools", ToolNode(tools, handle_tool_errors=tell_model))
    graph.add_edge(START, "think")
    graph.add_conditional_edges("think", tools_condition)
    graph.add_edge("tools", "think")
    state = await graph.compile().ainvoke({"messages": [HumanMessage(task.text)]})
    return str(state["messages"][-1].text)
