"""Makes an agent of a gRPC service."""

import asyncio
import re
from collections import Counter
from collections.abc import Collection, Sequence

from google.protobuf.descriptor_pb2 import FileDescriptorProto

from hailwire.rpc.contracts import comments_in
from hailwire.rpc.proto_schema import effect_of
from hailwire.sdk.agent import Agent
from hailwire.sdk.effect import Effect
from hailwire.settings import SetupError
from hailwire.toolkits.grpc.descriptors import chosen_methods, files_in, matching
from hailwire.toolkits.grpc.method_tool import MethodTool
from hailwire.toolkits.grpc.reflection import reflected_files
from hailwire.toolkits.grpc.upstream import Upstream

CAPABILITY = "grpc-service"
WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[./]")


async def service_agent(upstream: Upstream) -> Agent:
    """Raises SetupError, or an Error if the service cannot be reached."""
    table = upstream.table
    files = await asyncio.to_thread(files_in, table.descriptor_set) if table.descriptor_set else []
    await upstream.connect()
    services = sorted({each.partition("/")[0] for each in table.methods})
    files = files or await reflected_files(upstream, services)
    description = table.description or f"Calls {', '.join(services)}."
    try:
        return await asyncio.to_thread(_build, upstream, description, files)
    except ValueError as error:  # Past a limit on names, descriptions or schemas.
        raise SetupError(str(error)) from None


def _build(upstream: Upstream, description: str, files: Sequence[FileDescriptorProto]) -> Agent:
    table, comments = upstream.table, comments_in(files)
    methods = chosen_methods(files, table.methods)
    effects = {path: Effect(effect_of(method)) for path, method in methods.items()}
    for pattern in sorted(table.effects):  # "*" sorts first, so a method's own entry wins.
        effect = Effect[table.effects[pattern].upper()]
        effects |= dict.fromkeys(matching("effects", pattern, methods), effect)
    guarded = {
        path for each in table.needs_approval for path in matching("needs_approval", each, methods)
    }
    tools = {path: MethodTool(upstream, path, each, comments) for path, each in methods.items()}
    if table.idempotency_field and not any(tool.key_field for tool in tools.values()):
        raise SetupError(
            f"idempotency_field: no chosen method takes a string {table.idempotency_field!r}"
        )
    agent = Agent(upstream.name, description, [CAPABILITY])
    for path, name in _tool_names(tools).items():
        agent.tool(
            name=name,
            description=tools[path].description,
            effect=effects[path],
            schema=tools[path].schema,
            needs_approval=path in guarded,
            untrusted=table.untrusted,
        )(tools[path].run)
    return agent


def _tool_names(paths: Collection[str]) -> dict[str, str]:
    """The method's name in snake case; where two clash, with its service's, then its package's."""
    forms = {
        path: [
            WORD_START.sub("_", each).lower()
            for each in (path.rpartition("/")[2], path.rpartition(".")[2], path)
        ]
        for path in paths
    }
    uses = Counter(name for names in forms.values() for name in set(names))
    return {
        path: next((name for name in names if uses[name] == 1), names[-1])
        for path, names in forms.items()
    }
