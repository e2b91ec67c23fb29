"""The steps of a turn that read the outside: gathering its context, and asking the model."""

from collections.abc import Sequence
from typing import Any

from hailwire.assistant.assembly import Assembler
from hailwire.assistant.catalogue import Catalogue
from hailwire.assistant.context import Context
from hailwire.assistant.messages import BYTES_PER_TOKEN, Said, chat_request, said, size_bytes
from hailwire.assistant.patience import patiently
from hailwire.assistant.transcript import CONTEXT_STEP, MODEL_STEP
from hailwire.rpc.errors import DeadlineExceeded, FailedPrecondition, OutOfRange
from hailwire.sdk.effect import Effect
from hailwire.sdk.tasks.task import Task
from hailwire.v1.model_pb2 import TIER_BALANCED, ChatReply, ChatRequest, ChatResponse
from hailwire.v1.tool_pb2 import EFFECT_READ_ONLY

MAX_SHORTENINGS = 4
LOADED_SHARE = 0.25
CUT_SHORT = "\n\n(The model reached its limit on output here.)"


class ModelCalls:
    plan: dict[str, Any]

    def __init__(self, task: Task, assembler: Assembler) -> None:
        self._task = task
        self._assembler = assembler
        self._context: Context | None = None
        self._catalogue: Catalogue | None = None
        self._loaded: dict[str, Said] = {}
        self._recorded_count = self._tokens = 0
        self._has_spoken = False
        self.count = 0
        self.messages: list[Said] = []
        """All that has been said since the user's message."""

    async def prepare(self) -> None:
        self.plan = await self._task.step(CONTEXT_STEP, self._assemble, effect=Effect.READ_ONLY)
        self._tokens = self.plan["context_tokens"]

    async def ask(
        self, loaded: Sequence[str], forbids_calls: bool = False, is_shown: bool = True
    ) -> tuple[Said, list[Said | None]]:
        """The reply, and the tool that each of its calls means."""
        if self.count:  # So that a crash never has more than one call paid for again.
            await self._task.saved()
        self.count += 1
        record = await patiently(self._task, MODEL_STEP, self._ask, loaded, forbids_calls, is_shown)
        self._loaded |= {spec["name"]: spec for spec in record["new_tools"]}
        self._tokens = record["tokens"]
        self._has_spoken |= is_shown and bool(record["reply"]["text"])
        self.messages.append(record["reply"])
        self._recorded_count = len(self.messages)
        return record["reply"], record["called"]

    async def _assemble(self) -> Any:
        self._context, self._catalogue, plan = await self._assembler.assemble(self._task)
        return plan

    async def _ask(self, loaded: Sequence[str], forbids_calls: bool, is_shown: bool) -> Any:
        task = self._task
        context = self._context = self._context or await Context.restore(
            task.mesh, self.plan, task.message
        )
        catalogue = await self._knowing(loaded)
        core = {spec["name"] for spec in context.core_tools}
        specs, room = {}, self._tokens * BYTES_PER_TOKEN * LOADED_SHARE
        for name in (n for n in reversed(loaded) if n in catalogue.tools and n not in core):
            spec = self._loaded.get(name) or catalogue.spec(name)
            if (size := sum(map(len, spec.values()))) <= room:
                specs[name], room = spec, room - size
        names = sorted(specs)
        new = {name: specs[name] for name in names if name not in self._loaded}
        tools = context.core_tools + [specs[name] for name in names]
        # Small talk that turns into work moves up a tier.
        tier = max(self.plan["tier"], TIER_BALANCED) if self.messages else self.plan["tier"]
        tokens, shortenings = self._tokens, 0
        while True:
            messages = context.seen(self.messages, tools, tokens)
            request = chat_request(messages, tools)
            request.tier, request.forbids_tool_calls = tier, forbids_calls
            try:
                reply = await self._stream(request, is_shown)
                break
            except OutOfRange as error:
                if (shortenings := shortenings + 1) > MAX_SHORTENINGS:
                    raise OutOfRange(f"{error}; give it a larger context window") from None
                sent_bytes = sum(map(size_bytes, messages)) + len(str(tools))
                tokens = int(min(tokens, sent_bytes / BYTES_PER_TOKEN) * 0.7)
        message = _plain(reply, forbids_calls)
        if reply.is_cut_short and is_shown and "tool_calls" not in message:
            message["text"] += CUT_SHORT
            await task.emit(CUT_SHORT)
        asked_for = [call["name"] for call in message.get("tool_calls", ())]
        catalogue = await self._knowing(asked_for)
        return {
            "added": self.messages[self._recorded_count :],
            "loaded": names,
            "new_tools": list(new.values()),
            "tokens": tokens,
            "model_id": reply.model_id,
            "reply": message,
            "called": [_facts(catalogue, name) for name in asked_for],
        }

    async def _stream(self, request: ChatRequest, is_shown: bool) -> ChatReply:
        replies: list[ChatReply] = []
        gap = "\n\n" * self._has_spoken

        async def receive(response: ChatResponse) -> None:
            nonlocal gap
            if response.HasField("reply"):
                replies.append(response.reply)
            elif is_shown:
                await self._task.emit(gap + response.text_delta)
                gap = ""

        try:
            await self._task.mesh.send("ModelService/Chat", request, receive)
        except DeadlineExceeded as error:  # A step would try again, and each try is a long wait.
            raise FailedPrecondition(str(error)) from None
        return replies[0]

    async def _knowing(self, names: Sequence[str]) -> Catalogue:
        """The tools may have changed since the turn began."""
        if self._catalogue is None or not self._catalogue.tools.keys() >= set(names):
            catalogues, task = self._assembler.catalogues, self._task
            self._catalogue = await catalogues.current(task.mesh, task.info.caller)
        return self._catalogue


def _plain(reply: ChatReply, forbids_calls: bool) -> Said:
    message = said("assistant", reply.message.text)
    if reply.message.tool_calls and not forbids_calls:
        message["tool_calls"] = [
            {"id": call.id, "name": call.name, "arguments_json": call.arguments_json}
            for call in reply.message.tool_calls
        ]
        message |= {"reasoning": reply.message.reasoning} if reply.message.reasoning else {}
    return message


def _facts(catalogue: Catalogue, name: str) -> Said | None:
    """A model may also use the dotted name that it has seen in some result."""
    by_full_name = (each for each in catalogue.tools.values() if each.name == name)
    if not (
        tool := catalogue.tools.get(name) or next(by_full_name, catalogue.registered.get(name))
    ):
        return None
    is_read_only = tool.effect == EFFECT_READ_ONLY
    return {"name": tool.name, "is_read_only": is_read_only, "is_untrusted": tool.is_untrusted}
