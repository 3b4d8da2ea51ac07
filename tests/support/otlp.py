"""An OTLP/HTTP receiver on loopback, which reads requests with OpenTelemetry's own protobuf messages."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def attributes_of(holder):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in holder.attributes}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        status = receiver.status if self.path == "/v1/traces" else 404
        receiver.headers.append(self.headers)
        receiver.answering.wait()
        if status == 200:
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                receiver.resource = attributes_of(batch.resource)
                receiver.spans += [span for scope in batch.scope_spans for span in scope.spans]
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def receiving():
    """Set its `status` to have it refuse, or clear `answering` to have it hang."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as receiver:
        receiver.spans, receiver.headers, receiver.status, receiver.answering = [], [], 200, threading.Event()
        receiver.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.server_port}"}
        receiver.answering.set()
        threading.Thread(target=receiver.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.answering.set()
            receiver.shutdown()
