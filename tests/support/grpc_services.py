"""gRPC services that know nothing of Hailwire."""

import asyncio
import re
import zlib
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import grpc
from google.protobuf import wrappers_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection
from grpc_tools import protoc

TILL = """
syntax = "proto3";
package shop;
import "google/protobuf/wrappers.proto";

service Till {
  // Gives back what it got.
  rpc EchoOrder(Order) returns (Order) { option idempotency_level = NO_SIDE_EFFECTS; }
  rpc Pay(Order) returns (Order);
  rpc Count(Order) returns (stream Order);
  rpc Upload(stream Order) returns (Order);
  rpc Shout(google.protobuf.StringValue) returns (google.protobuf.StringValue);
}
service BackOffice { rpc Pay(Order) returns (Order); }

message Order {
  // What is wanted.
  string call = 1;
  int64 count = 2;
  repeated Order parts = 3;
  string request_id = 4;
  string fails_with = 5;
  bytes photo = 6;
}
"""


def compiled(folder):
    """The path of a descriptor set for TILL, which lacks its import."""
    (folder / "till.proto").write_text(TILL)
    out, included = folder / "till.binpb", Path(protoc.__file__).with_name("_proto")
    options = [f"-I{folder}", f"-I{included}", "--include_source_info", f"-o{out}"]
    assert protoc.main(["protoc", *options, "till.proto"]) == 0
    return out


class Till:
    def __init__(self, descriptor_set):
        self.descriptor_set, self.calls, self._pool = descriptor_set, [], DescriptorPool()
        self._pool.AddSerializedFile(wrappers_pb2.DESCRIPTOR.serialized_pb)
        self._pool.Add(FileDescriptorSet.FromString(descriptor_set.read_bytes()).file[0])
        self._order = GetMessageClass(self._pool.FindMessageTypeByName("shop.Order"))

    @asynccontextmanager
    async def serving(self, port=0, reflects=True, credentials=None):
        """Gives its address. Its reflection is v1alpha alone."""
        codec = self._order.FromString, self._order.SerializeToString
        echo = grpc.unary_unary_rpc_method_handler(self._echo, *codec)
        count = grpc.unary_stream_rpc_method_handler(self._count, *codec)
        methods = {"EchoOrder": echo, "Pay": echo, "Shout": echo, "Count": count}
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("shop.Till", methods)]
        )
        if reflects:
            reflection.enable_server_reflection(["shop.Till"], server, self._pool)
        if credentials:
            port = server.add_secure_port(f"127.0.0.1:{port}", credentials)
        else:
            port = server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            await server.stop(None)

    async def _echo(self, order, context):
        metadata = dict(context.invocation_metadata())
        self.calls.append((order, metadata))
        if order.fails_with == "silence":
            await asyncio.Event().wait()
        if order.fails_with == "flood":
            return self._order(photo=bytes(5 * 2**20))
        if order.fails_with:
            said = f"no luck for {metadata.get('authorization')}"
            await context.abort(grpc.StatusCode[order.fails_with], said)
        return order

    async def _count(self, order, _):
        for count in range(order.count):
            yield self._order(count=count, photo=order.photo)


def etcd_descriptors(program):
    """Go's generated code embeds each file gzipped, under a shorter name than it is imported by."""
    data, files = memoryview(Path(program).read_bytes()), {}
    for start in re.finditer(b"\x1f\x8b\x08\0\0\0\0\0", data):
        with suppress(Exception):
            packed = data[start.start() : start.start() + 100_000]
            file = FileDescriptorProto.FromString(zlib.decompressobj(31).decompress(packed))
            files[file.name] = file
    chosen = [files["rpc.proto"]]
    for path in chosen[0].dependency:
        if path.startswith("etcd/"):
            chosen.append(files[Path(path).name])
            chosen[-1].name = path
    return FileDescriptorSet(file=chosen).SerializeToString()
