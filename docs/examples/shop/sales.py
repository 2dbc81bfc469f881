"""Adds up what was sold. Each order counts once, however often Kafka delivers it."""

import os

import psycopg
from confluent_kafka import Consumer

from outbox import inbox

ADD_SALE = """INSERT INTO sales VALUES (%(product)s, %(quantity)s)
    ON CONFLICT (product) DO UPDATE SET sold = sales.sold + excluded.sold"""


def handle(connection: psycopg.Connection, event: inbox.ReceivedEvent) -> bool:
    with inbox.continue_trace(event, "sales"), connection.transaction():
        if is_new := inbox.claim(connection, "sales", event.id):
            connection.execute(ADD_SALE, event.json())
        return is_new


def main() -> None:
    consumer = Consumer(
        {
            "bootstrap.servers": os.environ["KAFKA_SERVERS"],
            "group.id": "sales",
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
        }
    )
    consumer.subscribe(["shop.orders"])
    try:
        with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as connection:
            while True:
                if (message := consumer.poll(1)) is not None:
                    event = inbox.from_kafka(message)
                    print("counted" if handle(connection, event) else "skipped", event.id)
                    # After the database's commit: a crash in between only repeats the message.
                    consumer.commit(message, asynchronous=False)
    finally:
        consumer.close()


if __name__ == "__main__":
    main()
