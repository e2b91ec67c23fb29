"""What the router and the wires need to know about one RPC, read from its descriptor."""

import functools
from dataclasses import dataclass

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message import DecodeError, Message

from hailwire.rpc.errors import InvalidArgument, Unimplemented
from hailwire.v1 import options_pb2


@dataclass(frozen=True, slots=True, eq=False)
class Method:
    path: str
    service: str
    full_name: str
    name: str
    grant: str
    """What a key needs in order to call it; empty if the method checks finer grants itself."""
    needs_space: bool
    request_type: type[Message]
    response_type: type[Message]
    streams_requests: bool
    streams_responses: bool
    options: MethodOptions


@functools.cache
def method_at(path: str) -> Method:
    """The method at a path such as `/hailwire.v1.ToolService/CallTool`."""
    service_name, _, name = path.removeprefix("/").partition("/")
    try:
        service = descriptor_pool.Default().FindServiceByName(service_name)
        found = service.methods_by_name[name]
    except KeyError:
        raise Unimplemented(f"there is no method {path[:200]!r}") from None
    options = found.GetOptions()
    grant = f"method:{service_name.removeprefix('hailwire.v1.')}/{name}"
    return Method(
        path=f"/{service_name}/{name}",
        service=service_name,
        full_name=found.full_name,
        name=name,
        grant="" if options.Extensions[options_pb2.any_key] else grant,
        needs_space=not options.Extensions[options_pb2.spaceless],
        request_type=message_factory.GetMessageClass(found.input_type),
        response_type=message_factory.GetMessageClass(found.output_type),
        streams_requests=found.client_streaming,
        streams_responses=found.server_streaming,
        options=options,
    )


def decode(message_type: type[Message], payload: bytes) -> Message:
    try:
        return message_type.FromString(payload)
    except DecodeError as error:
        name = message_type.DESCRIPTOR.name
        raise InvalidArgument(f"not a valid {name}, or nested over 100 deep: {error}") from error
