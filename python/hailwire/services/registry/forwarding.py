"""Passes a call on to one process of an agent, which may then act for the caller."""

from typing import Any

from hailwire.rpc.call import Call
from hailwire.rpc.errors import Error, NotDelivered
from hailwire.rpc.turns import take_turn
from hailwire.services.keys.guard import Guard
from hailwire.services.registry.directory import Entry, Instance


class Forwarder:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def choose(self, entry: Entry, tool_or_service: str, call: Call) -> Instance | None:
        def is_able(instance: Instance) -> bool:
            return instance.can_serve(tool_or_service, call.space)

        if entry.paused:
            return None
        chosen = take_turn(entry.instances, is_able)
        return take_turn(entry.leaving, is_able) if call.acting_for and not chosen else chosen

    async def forward(self, instance: Instance, request: Any, call: Call) -> Any:
        handle = self._guard.lend(call.identity, call.space, instance.identity.key_id)
        instance.open_calls += 1
        try:
            onward = Call(
                call.method, call.space, call.deadline, handle, call.caller, send=call.send
            )
            onward.traceparent = call.traceparent
            return await instance.peer.dispatch(request, onward)
        finally:
            instance.open_calls -= 1
            self._guard.recall(handle)


def absent(entry: Entry, call: Call) -> Error:
    where = f" for the space {call.space!r}" if entry.instances else ""
    state = "paused" if entry.paused else f"not running{where}"
    return NotDelivered(f"agent {entry.card.name!r} is {state}")
