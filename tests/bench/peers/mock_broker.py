"""Hosts librdkafka's mock broker, and prints its address."""

import signal

from outbox.relay.demo.broker import embedded_topic

with embedded_topic() as topic:
    print(topic.bootstrap_servers)
    signal.pause()
