"""Puts an `interrupt` to a person, and runs the interrupted code again with the answers."""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.runtime import get_runtime
from langgraph.types import Command, interrupt

from hailwire.frameworks.durable_run import Denied, DurableRun


async def answer_to(run: DurableRun, question: Any, defaults: dict[str, Any]) -> Any:
    if isinstance(question, dict) and question.keys() == {"action_requests", "review_configs"}:
        reviews = zip(question["action_requests"], question["review_configs"], strict=True)
        return {"decisions": [await _decide(run, defaults, *each) for each in reviews]}
    said = await run.task.ask(question)
    return said.text if said.data is None else said.data


async def _decide(
    run: DurableRun, defaults: dict[str, Any], action: dict[str, Any], review: dict[str, Any]
) -> Any:
    """For one call that HumanInTheLoopMiddleware holds back."""
    allowed = review["allowed_decisions"]
    if "approve" not in allowed and "respond" in allowed:
        return {"type": "respond", "message": (await run.task.ask(action)).text}
    try:
        await run.approve(action["name"], defaults.get(action["name"], {}) | action["args"])
    except Denied as denial:
        return {"type": "reject", "message": str(denial)}
    return {"type": "approve"}


async def with_answers(
    answers: list[Any], call: Callable[[RunnableConfig], Awaitable[Any]], config: RunnableConfig
) -> Any:
    """Calls it once, in such a way that its calls of `interrupt` return these answers in order.

    LangGraph takes answers only by resuming a checkpoint, so a graph of one node collects them.
    """
    if not answers:
        return await call(config)
    runtime: Any = get_runtime()
    left, results = list(answers), []

    @entrypoint(checkpointer=InMemorySaver(), store=runtime.store)
    async def resumed(_: Any, config: RunnableConfig) -> None:
        while left:
            interrupt(None)
        results.append(await call(config))

    settings = config["configurable"].items()
    own = {key: each for key, each in settings if not key.startswith(("__", "checkpoint"))}
    token = var_child_runnable_config.set(None)  # Or it would be a subgraph, with no checkpoints.
    try:
        given: Any = "start"
        while not results:
            paused = await resumed.ainvoke(given, {"configurable": own}, context=runtime.context)
            if left:
                given = Command(resume={paused["__interrupt__"][0].id: left.pop(0)})
    finally:
        var_child_runnable_config.reset(token)
    return results[0]
