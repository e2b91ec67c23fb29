"""Where clients are told to find a server."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Addresses:
    http_url: str = ""
    grpc_address: str = ""

    def for_this_call(self) -> "Addresses":
        return follower.get() or self


follower: ContextVar[Addresses | None] = ContextVar("follower", default=None)
"""Set while a call is served that another server has passed on."""
