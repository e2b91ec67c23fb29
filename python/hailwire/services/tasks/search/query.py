"""Which tasks a list is of: a request's filters, within what one key may see."""

from collections.abc import Collection
from dataclasses import dataclass

from hailwire.rpc.auth.identity import Identity
from hailwire.rpc.auth.space_grants import hold_in
from hailwire.rpc.paging import page_position, page_token
from hailwire.v1.task_pb2 import ListTasksRequest

Position = tuple[int, str]
"""A task's place in a list: when its state last changed, in microseconds, and its id."""


@dataclass(frozen=True)
class Query:
    request: ListTasksRequest
    caller: Identity
    space: str | None
    """None means all of the caller's."""
    states: Collection[int] = ()
    """If there are any, a task must be in one of them."""

    @property
    def since_micros(self) -> int:
        return self.request.since_time.ToMicroseconds()

    @property
    def before(self) -> Position:
        is_set = self.request.HasField("before_time")
        return self.request.before_time.ToMicroseconds() if is_set else 2**63 - 1, ""

    @property
    def page_start(self) -> Position:
        micros, _, task_id = page_position(self.request.page_token, "").partition(" ")
        if not micros:
            return self.before
        return min(self.before, (page_position(page_token(micros), 0), task_id))

    def admits(self, space: str, agent: str, handler: str, state: int) -> bool:
        request = self.request
        return (
            (space in self.caller.spaces if self.space is None else space == self.space)
            and (
                space == self.space
                or hold_in(space, self.caller, (f"task:{agent}", f"oversee:{agent}"))
            )
            and f"task:{agent}" in self.caller.grants
            and request.agent in ("", agent)
            and request.handler in ("", handler)
            and request.state in (0, state)
            and (not self.states or state in self.states)
        )

    def only_caller(self, agent: str) -> str:
        """The key whose tasks alone are listed of this agent's. Empty if every key's are."""
        sees_all = not self.request.only_own and f"oversee:{agent}" in self.caller.grants
        return "" if sees_all else self.caller.key_id
