"""Rebuilds, from a turn's journal, what its model saw in each call."""

from collections.abc import Iterator
from typing import NamedTuple

from hailwire.assistant.context import Context
from hailwire.assistant.messages import Said, chat_request
from hailwire.assistant.tiers import NAMED
from hailwire.assistant.tool_fitting import offered
from hailwire.assistant.transcript import Transcript, model_of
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


async def model_calls(mesh: Mesh, task_id: str) -> Iterator[ModelCall]:
    """Whatever has since been deleted or forgotten is left out."""
    task = await mesh.task(task_id).get()
    transcript = await Transcript.read(mesh, task)
    if transcript.plan is None:
        raise FailedPrecondition(f"task {task_id} has no recorded context, or that has been erased")
    message = task.history[0] if task.history else Message()
    return _replayed(await Context.restore(mesh, transcript.plan, message), transcript)


def _replayed(context: Context, transcript: Transcript) -> Iterator[ModelCall]:
    since: list[Said] = []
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
