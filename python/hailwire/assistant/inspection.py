"""Rebuilds, from the journal of a turn or a dream, what its model saw in each call."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hailwire.assistant.context import Context
from hailwire.assistant.messages import JsonObject, chat_request
from hailwire.assistant.tiers import NAMED
from hailwire.assistant.tool_selection import offered
from hailwire.assistant.transcript import CONTEXT_STEP, THINK_STEP, Transcript, model_of
from hailwire.rpc.errors import FailedPrecondition
from hailwire.sdk.mesh import Mesh
from hailwire.v1.message_pb2 import Message
from hailwire.v1.model_pb2 import ChatMessage, ChatRequest


class ModelCall(NamedTuple):
    model_id: str
    request: ChatRequest
    """Its messages and tools."""
    reply: ChatMessage
    tier: str
    """Its name. Empty, like the reason, if the journal does not say."""
    tier_reason: str


def has_model_calls(steps: Iterable[str]) -> bool:
    """Whether a task with these steps is of a kind that records them."""
    return any(step.partition("#")[0] in (CONTEXT_STEP, THINK_STEP) for step in steps)


async def model_calls(mesh: Mesh, task_id: str) -> Iterator[ModelCall]:
    """Whatever has since been forgotten is left out, and from a turn also what was deleted."""
    task = await mesh.task(task_id).get()
    transcript = await Transcript.read(mesh, task)
    if transcript.dream_calls:
        return map(_as_recorded, transcript.dream_calls)
    if transcript.plan is None:
        raise FailedPrecondition(
            f"task {task_id} has no recorded context, or that is erased or hidden from this key"
        )
    message = task.history[0] if task.history else Message()
    return _replayed(await Context.restore(mesh, transcript.plan, message), transcript)


def _as_recorded(call: dict[str, Any]) -> ModelCall:
    request = chat_request(call["messages"], [])
    return ModelCall(call["model_id"], request, ChatMessage(**call["reply"]), "", "")


def _replayed(context: Context, transcript: Transcript) -> Iterator[ModelCall]:
    since: list[JsonObject] = []
    specs = {spec["name"]: spec for spec in context.core_tools}
    for call in transcript.model_calls:
        since += call["added"]
        specs |= {spec["name"]: spec for spec in call["new_tools"]}
        tier, tokens = call.get("tier", ""), call["tokens"]
        loaded = [specs[name] for name in call["loaded"]]
        # A call with no tier is from before tools were fitted.
        tools = offered(context.core_tools, loaded, tokens) if tier else context.core_tools + loaded
        model = model_of(transcript.plan or {}, NAMED.get(tier, 0))
        request = chat_request(context.seen(since, tools, tokens, model).messages, tools)
        reply = ChatMessage(**call["reply"])
        yield ModelCall(call["model_id"], request, reply, tier, call.get("tier_reason", ""))
        since.append(call["reply"])
