"""Spans through the OpenTelemetry SDK. Imported only when tracing is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from hailwire.rpc.errors import code_name
from hailwire.rpc.tracing import TRACEPARENT_HEADER, Attributes


class OtelTracer:
    def __init__(self, service_name: str) -> None:
        is_named = "service.name" in OTELResourceDetector().detect().attributes
        resource = Resource.create({} if is_named else {"service.name": service_name})
        # Not made the global one: libraries would then export spans whose content we do not know.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("hailwire")
        self._propagator = TraceContextTextMapPropagator()

    @contextmanager
    def span(
        self, name: str, kind: str, parent: str | None, attributes: Attributes
    ) -> Iterator[None]:
        context = None
        if parent is not None:
            context = self._propagator.extract({TRACEPARENT_HEADER: parent}, Context())
        # An error's message may quote content, so only its code is kept.
        with self._tracer.start_as_current_span(
            name,
            context,
            trace.SpanKind[kind],
            attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except Exception as fault:
                span.set_attribute("error.type", code_name(fault))
                span.set_status(trace.StatusCode.ERROR)
                raise

    def traceparent(self) -> str:
        headers: dict[str, str] = {}
        self._propagator.inject(headers)
        return headers.get(TRACEPARENT_HEADER, "")

    def note(self, attributes: Attributes) -> None:
        trace.get_current_span().set_attributes(attributes)

    def close(self) -> None:
        """Sends the spans that are waiting."""
        self._provider.shutdown()
