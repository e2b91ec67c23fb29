"""Hailwire: tools, memory and tasks for AI agents, as protobuf services."""

from hailwire.rpc.errors import (
    Aborted,
    AlreadyExists,
    Cancelled,
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    NotDelivered,
    NotFound,
    OutOfRange,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    Unimplemented,
)
from hailwire.sdk.agent import Agent
from hailwire.sdk.connect import connect
from hailwire.sdk.effect import Effect
from hailwire.sdk.events import Event
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.served_call import ServiceCall, ToolCall
from hailwire.settings import SetupError

__all__ = [
    "Aborted",
    "Agent",
    "AlreadyExists",
    "Cancelled",
    "DataLoss",
    "DeadlineExceeded",
    "Effect",
    "Error",
    "Event",
    "FailedPrecondition",
    "Internal",
    "InvalidArgument",
    "Mesh",
    "NotDelivered",
    "NotFound",
    "OutOfRange",
    "PermissionDenied",
    "ResourceExhausted",
    "ServiceCall",
    "SetupError",
    "ToolCall",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
    "connect",
]
