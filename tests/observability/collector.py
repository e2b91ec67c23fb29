"""Takes spans over OTLP, as a collector does."""

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

TRACE_ID, CALLER_ID = "ab" * 16, "cd" * 8
TRACEPARENT = f"00-{TRACE_ID}-{CALLER_ID}-01"
CALL_TOOL = "hailwire.v1.ToolService/CallTool"


class Receiver:
    def __init__(self):
        self.spans, self.raw = {}, b""

    def app_at(self, _):
        async def receive(request):
            self.add(await request.body())
            return Response()

        return Starlette(routes=[Route("/v1/traces", receive, methods=["POST"])])

    def add(self, body):
        self.raw += body
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            for scope in resource.scope_spans:
                self.spans |= {span.span_id.hex(): span for span in scope.spans}

    def named(self, name):
        ours = [each for each in self.spans.values() if each.trace_id.hex() == TRACE_ID]
        return [each for each in ours if each.name == name]

    def path_to(self, name):
        """From the caller down. Empty until every span on the way has come."""
        names, span = [], next(iter(self.named(name)), None)
        while span:
            names.insert(0, span.name)
            if span.parent_span_id.hex() == CALLER_ID:
                return names
            span = self.spans.get(span.parent_span_id.hex())
        return []


def attributes(span):
    return {each.key: each.value.string_value or each.value.int_value for each in span.attributes}
