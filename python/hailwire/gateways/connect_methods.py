"""Describes our methods to Connect's library, for its servers and its clients."""

from typing import Any

from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType

from hailwire.rpc.method import Method


def method_info(method: Method) -> MethodInfo[Any, Any]:
    return MethodInfo(
        name=method.name,
        service_name=method.service,
        input=method.request_type,
        output=method.response_type,
        # Declaring a method safe would allow GET, which puts requests into URLs and access logs.
        idempotency_level=IdempotencyLevel.UNKNOWN,
        stream_type=StreamType.SERVER_STREAM if method.streams_responses else StreamType.UNARY,
    )
