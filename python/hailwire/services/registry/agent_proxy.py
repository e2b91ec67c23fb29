"""Passes a call on to one process of an agent, which may then act for the caller."""

from collections.abc import Awaitable, Callable
from typing import Any

from hailwire.rpc.auth.identity import TaskContext
from hailwire.rpc.call import Call
from hailwire.rpc.concurrency.least_busy import pick_least_busy
from hailwire.rpc.errors import Error, NotDelivered, Unavailable
from hailwire.services.keys.guard import Guard
from hailwire.services.registry.directory import Deployment, Instance


class ServerLost(Unavailable):
    """The server that the agent's process is connected to was lost during the call."""


class AgentProxy:
    def __init__(
        self, guard: Guard, note_hosted_call: Callable[[TaskContext], Awaitable[None]]
    ) -> None:
        self._guard = guard
        self._note_hosted_call = note_hosted_call

    def choose(self, deployment: Deployment, tool_or_service: str, call: Call) -> Instance | None:
        def is_able(instance: Instance) -> bool:
            return instance.can_serve(tool_or_service)

        if deployment.paused:
            return None
        chosen = pick_least_busy(deployment.instances, is_able)
        return (
            pick_least_busy(deployment.leaving, is_able)
            if call.acting_for and not chosen
            else chosen
        )

    async def forward(self, instance: Instance, request: Any, call: Call) -> Any:
        handle = self._guard.delegate(call.identity, call.space, instance.identity.key_id)
        instance.open_calls += 1
        try:
            if instance.is_hosted and call.acting_for and call.identity.task:
                await self._note_hosted_call(call.identity.task)
            onward = Call(
                call.method, call.space, call.deadline, handle, call.caller, send=call.send
            )
            onward.traceparent = call.traceparent
            return await instance.peer.dispatch(request, onward)
        except Unavailable as error:
            if (
                instance.link
                and instance.link.closed.done()
                and not isinstance(error, NotDelivered)
            ):
                raise ServerLost(str(error)) from None
            raise
        finally:
            instance.open_calls -= 1
            self._guard.recall(handle)


def absent(deployment: Deployment) -> Error:
    state = "paused" if deployment.paused else "not running"
    return NotDelivered(f"agent {deployment.card.name!r} is {state}")
