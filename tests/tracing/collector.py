"""An OTLP receiver on loopback, for both protocols."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.support.cluster import wait_until


def variables(protocol, port, **more):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    } | more


def _value(value):
    value = getattr(value, value.WhichOneof("value"))
    return list(map(_value, value.values)) if hasattr(value, "values") else value


def _attributes(owner):
    return {each.key: _value(each.value) for each in owner.attributes}


class Collector:
    def __init__(self):
        self.spans, self.ports = [], {}

    def variables(self, protocol, **more):
        return variables(protocol, self.ports[protocol], **more)

    def Export(self, request, _context=None, protocol="grpc"):
        for process in request.resource_spans:
            for span in [span for scope in process.scope_spans for span in scope.spans]:
                received = SimpleNamespace(
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    state=span.trace_state,
                    links={link.span_id.hex() for link in span.links},
                    error=span.status.message,
                    start=span.start_time_unix_nano,
                    end=span.end_time_unix_nano,
                    attributes=_attributes(span),
                    service=_attributes(process.resource)["service.name"],
                    protocol=protocol,
                )
                self.spans.append(received)
        return otlp.ExportTraceServiceResponse()

    def find(self, **wanted):
        return [span for span in list(self.spans) if wanted.items() <= vars(span).items()]

    def wait_for(self, count, **wanted):
        wait_until(lambda: len(self.find(**wanted)) >= count, f"{count} spans have {wanted}")
        return self.find(**wanted)

    def outline(self, trace, root, count):
        """The names of the spans below `root`, nested, once the trace has `count`."""
        spans = self.wait_for(count, trace=trace)
        assert len(spans) == count

        def below(parent):
            children = [span for span in spans if span.parent == parent]
            return sorted(
                (each.name.removeprefix("shardbag."), below(each.id)) for each in children
            )

        return below(root)


@contextmanager
def collecting():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            assert self.path == "/v1/traces"
            request = otlp.ExportTraceServiceRequest.FromString(body)
            collector.Export(request, protocol="http/protobuf")
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadPoolExecutor(2) as threads, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        rpc = grpc.server(threads)
        otlp_grpc.add_TraceServiceServicer_to_server(collector, rpc)
        collector.ports["grpc"] = rpc.add_insecure_port("127.0.0.1:0")
        collector.ports["http/protobuf"] = http.server_port
        rpc.start()
        threading.Thread(target=http.serve_forever, args=[0.05]).start()
        try:
            yield collector
        finally:
            http.shutdown()
            rpc.stop(0).wait()
