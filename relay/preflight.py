"""What reading the log without loss needs of the database."""

from typing import Any

from psycopg import Connection
from psycopg.errors import ReadOnlySqlTransaction

from outbox.database import execute, quote_schema
from outbox.errors import ConfigError

DRAWN_IN_ORDER = "seqcache = 1 AND seqincrement = 1 AND NOT seqcycle"
_FACTS = f"""
SELECT pg_is_in_recovery(), {DRAWN_IN_ORDER}
FROM pg_sequence WHERE seqrelid = '{{schema}}.event_seq_seq'::regclass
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
