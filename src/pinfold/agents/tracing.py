"""OpenTelemetry spans in the GenAI conventions. They hold names and counts, and never content."""

import os
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from opentelemetry import trace

from pinfold import log
from pinfold.log import logger
from pinfold.recording.tape import LiveCall, Tape
from pinfold.records.recording import Outcome, Reply
from pinfold.specs import Pointer

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_PROVIDERS = {"bedrock": "aws.bedrock", "google": "gcp.gemini"}


def provider() -> trace.TracerProvider | None:
    """The project's tracer provider, else one for the OTLP endpoint, else None."""
    configured = trace.get_tracer_provider()
    if not isinstance(configured, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return configured
    return _exporting() if any(map(os.environ.get, _ENDPOINTS)) else None


@cache
def _exporting() -> trace.TracerProvider | None:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    kind = "grpc" if protocol == "grpc" else "http"
    try:
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporters = import_module(f"opentelemetry.exporter.otlp.proto.{kind}.trace_exporter")
    except ImportError:
        logger.warning(
            "an OTLP endpoint is set, but no spans will be sent; install opentelemetry-sdk and "
            f"opentelemetry-exporter-otlp-proto-{kind}"
        )
        return None
    own = TracerProvider()
    own.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
    return own


class Tracer:
    """The spans of one run."""

    def __init__(
        self, source: trace.TracerProvider, run: str, bundle: str, pointers: Mapping[str, Pointer]
    ) -> None:
        self._tracer, self._pointers = source.get_tracer("pinfold"), pointers
        self._ids = {"pinfold.run.id": run, "pinfold.bundle.id": bundle}

    async def agent(self, name: str, model: str, tape: Tape, work: Awaitable[Outcome]) -> Outcome:
        known = {"gen_ai.agent.name": name, **self._model(model)}
        with self._span("invoke_agent", name, tape, known) as span:
            outcome = await work
            span.set_attribute("pinfold.status", outcome.status)
            span.set_attribute("pinfold.violations", [each.rule for each in outcome.violations])
            if outcome.failure:
                _fail(span, outcome.failure.kind)
            return outcome

    @contextmanager
    def hook(self, call: LiveCall) -> Iterator[None]:
        """A tape hook, so a live call gets a span and one that a recording serves gets none."""
        name = call.name
        if call.kind == "model":
            known = self._model(name)
            match call.request:
                case {"body": {"model": str(asked)}} | {"model": {"name": str(asked)}}:
                    known["gen_ai.request.model"] = asked
            embeds = isinstance(call.request, dict) and "embed" in call.request
            operation, name = "embeddings" if embeds else "chat", known["gen_ai.request.model"]
        elif call.kind == "retrieval":
            operation, known = "retrieval", {"gen_ai.data_source.id": name}
        elif call.kind in ("tool", "action"):
            operation, known = "execute_tool", {"gen_ai.tool.name": name}
        else:
            yield
            return
        with self._span(operation, name, call, known) as span:
            yield
            if isinstance(call.response, Reply):
                _describe(span, call.response)

    def _model(self, name: str) -> dict[str, str]:
        pointer = self._pointers[name]
        return {
            "gen_ai.provider.name": _PROVIDERS.get(pointer.provider, pointer.provider),
            "gen_ai.request.model": pointer.name,
        }

    @contextmanager
    def _span(
        self, operation: str, subject: str, of: Tape | LiveCall, known: Mapping[str, str]
    ) -> Iterator[trace.Span]:
        place = {"pinfold.step": of.step, "pinfold.item.id": log.scrub(of.item)}
        is_remote = operation in ("chat", "embeddings")
        # An exception's text may quote a message, so only its type is kept.
        with self._tracer.start_as_current_span(
            f"{operation} {subject}",
            kind=trace.SpanKind.CLIENT if is_remote else trace.SpanKind.INTERNAL,
            attributes={"gen_ai.operation.name": operation, **known, **self._ids, **place},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except BaseException as error:
                _fail(span, type(error).__name__)
                raise


def _fail(span: trace.Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)


def _describe(span: trace.Span, reply: Reply) -> None:
    known: dict[str, Any] = {
        "gen_ai.response.model": reply.model,
        "gen_ai.response.finish_reasons": reply.finish and [reply.finish],
        "gen_ai.usage.input_tokens": None if reply.lacks_usage else reply.input_tokens,
        "gen_ai.usage.output_tokens": None if reply.lacks_usage else reply.output_tokens,
    }
    span.set_attributes({key: value for key, value in known.items() if value is not None})
