"""What reading the log without loss needs of the database."""

from typing import Any

from psycopg import Connection
from psycopg.errors import ReadOnlySqlTransaction

from outbox.database import quote_schema
from outbox.errors import ConfigError
from outbox.relay.handover import execute

_FACTS = """
SELECT pg_is_in_recovery(), seqcache = 1 AND seqincrement = 1 AND NOT seqcycle
FROM pg_sequence WHERE seqrelid = '{schema}.event_seq_seq'::regclass
"""


def check_database(connection: Connection[Any], schema: str) -> None:
    [(standby, ordered)] = execute(connection, schema, _FACTS)
    if standby:
        raise ReadOnlySqlTransaction("this server is a standby: point the relay at the primary")
    if not ordered:
        raise ConfigError(
            "The event sequence does not hand out its values in order, so events could be skipped. "
            f"Run: ALTER TABLE {quote_schema(schema)}.event ALTER seq SET CACHE 1 "
            "SET INCREMENT 1 SET NO CYCLE"
        )
