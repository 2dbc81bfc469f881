"""An instrumented application: it emits an event during a request, then consumes it."""

import sys

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import outbox
from outbox.database import connect
from outbox.inbox import continue_trace, from_kafka
from tests.rig.kafka import Kafka


def main(database_url, brokers, topic):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    request = trace.get_tracer("shop").start_as_current_span("POST /orders")
    with request, connect(database_url) as connection, connection.transaction():
        outbox.emit(connection, topic, {"card": "4242-private"}, key="private-7")
    (record,) = Kafka(brokers).wait_for(topic, 1)
    with continue_trace(from_kafka(record)):
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
