import enum

from hailwire.v1 import tool_pb2


class Effect(enum.Enum):
    """What running something twice would do."""

    READ_ONLY = tool_pb2.EFFECT_READ_ONLY
    """It changes nothing, so it may run again."""
    IDEMPOTENT = tool_pb2.EFFECT_IDEMPOTENT
    """It may run again with the same idempotency key."""
    UNSAFE = tool_pb2.EFFECT_UNSAFE
    """Running it again would repeat its effect."""
