"""The producer and the headers of the hand-written loops."""

from confluent_kafka import Producer


def new_producer(servers):
    return Producer(
        {
            "bootstrap.servers": servers,
            "enable.idempotence": True,
            "partitioner": "murmur2_random",
            "batch.size": 524_288,
            "linger.ms": 10,
            "socket.nagle.disable": True,
            "delivery.report.only.error": True,
            "on_delivery": _stop,
        }
    )


def headers(id, type, time):
    return {
        "ce_specversion": b"1.0",
        "ce_id": id.encode(),
        "ce_source": b"/outbox",
        "ce_type": type.encode(),
        "ce_time": time.encode(),
        "content-type": b"application/json",
    }


def _stop(error, _):
    raise SystemExit(str(error))
