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
    OutcomeUnknown,
    OutOfRange,
    PermissionDenied,
    ResourceExhausted,
    StepFailed,
    Unauthenticated,
    Unavailable,
    Unimplemented,
)
from hailwire.sdk.agent import Agent
from hailwire.sdk.connect import connect
from hailwire.sdk.content import Allowance
from hailwire.sdk.effect import Effect
from hailwire.sdk.events import Event
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.runs import Result, Run, TaskFailed, Update
from hailwire.sdk.served_call import ServiceCall, ToolCall
from hailwire.sdk.tasks.task import Task
from hailwire.settings import SetupError

__all__ = [
    "Aborted",
    "Agent",
    "Allowance",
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
    "OutcomeUnknown",
    "PermissionDenied",
    "ResourceExhausted",
    "Result",
    "Run",
    "ServiceCall",
    "SetupError",
    "StepFailed",
    "Task",
    "TaskFailed",
    "ToolCall",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
    "Update",
    "connect",
]
