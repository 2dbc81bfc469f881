"""The other ends of a relay's telemetry: a scraper, and a collector that speaks OTLP."""

import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families


def get(url):
    """Return the status and text at `url`, or (None, "") while nothing listens there."""
    connection = HTTPConnection(urlsplit(url).netloc, timeout=20)
    try:
        connection.request("GET", urlsplit(url).path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


class Scrape:
    def __init__(self, *addresses):
        self.text = "".join(get(f"http://{address}/metrics")[1] for address in addresses)
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def values(self, name, **labels):
        return [
            sample.value
            for sample in self.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]


def attributes(item):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in item.attributes}


class Server(ThreadingHTTPServer):
    """Answers each POST with the status that `answer(path, headers, body)` returns."""

    def __init__(self, answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                self.send_response(answer(self.path, self.headers, body))
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Collector(Server):
    def __init__(self):
        super().__init__(self._receive)
        self.spans, self.metrics, self.resources = [], [], []
        self.received = b""

    def _receive(self, path, _, body):
        self.received += body
        if path == "/v1/traces":
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.resources.append(attributes(batch.resource))
                self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        else:
            for batch in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.resources.append(attributes(batch.resource))
                self.metrics += [m for scope in batch.scope_metrics for m in scope.metrics]
        return 200
