"""Changes rows of `delivery` on an operator's word, a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from psycopg.types.json import Json

from outbox.relay import queues
from outbox.relay.admin.changes import ChangeLog, Tally
from outbox.relay.admin.selection import Sql
from outbox.relay.retention.locks import LIMIT_IDLING

__all__ = ["DISCARD", "HAPPENED", "HURRY", "MATCHING", "RETRY", "SEND_AGAIN", "Verdict", "apply"]

BATCH = 1_000

# A delivery that died after the operator looked is not one that they decided about.
_AS_SEEN = (
    "v.state = %(state)s AND (v.state NOT IN ('dead', 'in_doubt') OR v.updated_at <= %(as_of)s)"
)

# Formatted with `condition`, on the event `e` and the delivery `v`.
MATCHING = f"""
FROM {{{{schema}}}}.delivery v JOIN {{{{schema}}}}.event e ON e.seq = v.seq
WHERE v.destination = %(destination)s AND {_AS_SEEN} AND {{condition}}
"""
_NEXT_BATCH = f"""
SELECT v.seq, v.replay {MATCHING}
  AND v.seq >= %(seq)s AND e.seq >= %(seq)s AND (v.seq, v.replay) > (%(seq)s, %(replay)s)
ORDER BY v.seq, v.replay LIMIT %(limit)s
"""
_CHANGE = f"""
WITH changed AS (
    UPDATE {{{{schema}}}}.delivery v SET {{assignments}}, updated_at = clock_timestamp()
    WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM {{{{schema}}}}.delivery
                WHERE (seq, destination, replay) = (given.seq, %(destination)s, given.replay))
        FROM unnest(%(seqs)s::bigint[], %(replays)s::bigint[]) given (seq, replay)))
      AND ({_AS_SEEN}) IS TRUE
    RETURNING seq, replay, topic, key
), noted AS (
    INSERT INTO {{{{schema}}}}.attempt (seq, replay, at, destination, outcome, reason)
    SELECT seq, replay, clock_timestamp(), %(destination)s, %(outcome)s, %(reason)s FROM changed
)
SELECT topic, key FROM changed
"""

# A row in a queue need not be its head, so it waits to be promoted.
_DUE = """
state = CASE WHEN position IS NULL THEN 'retrying' ELSE 'waiting' END,
due_at = CASE WHEN position IS NULL THEN now() END, attempts = 0, tries = 0, crashes = 0
"""
_FINISHED = "position = NULL, due_at = NULL"


@dataclass(frozen=True)
class Verdict:
    outcome: str
    """The word for it in the delivery's history."""
    assignments: str


# While an earlier call may have had its effect, the provider's key window keeps running.
RETRY = Verdict(
    "retried", f"{_DUE}, first_attempt_at = CASE WHEN uncertain THEN first_attempt_at END"
)
HURRY = Verdict("retried", "due_at = now()")
SEND_AGAIN = Verdict("resolved: send again", f"{_DUE}, uncertain = false, first_attempt_at = NULL")
HAPPENED = Verdict("resolved: happened", f"state = 'sent', error = NULL, {_FINISHED}")
DISCARD = Verdict("discarded", f"state = 'discarded', {_FINISHED}")


def apply(
    log: ChangeLog,
    tally: Tally,
    verdict: Verdict,
    *,
    destination: int,
    state: str,
    condition: Sql,
    as_of: datetime,
) -> None:
    """Relays wait only while a batch is written, not while it is searched for."""
    scope = {"destination": destination, "state": state, "as_of": as_of}
    note = {"outcome": verdict.outcome, "reason": f"by {log.actor}"}
    statement = _CHANGE.format(assignments=verdict.assignments)
    for rows in _batches(log, condition, scope):
        keys = {"seqs": [row.seq for row in rows], "replays": [row.replay for row in rows]}
        with log.transaction():
            log.execute(LIMIT_IDLING)
            log.execute(queues.LOCK_EXCLUSIVE, scope)
            changed = log.execute(statement, scope | note | keys).fetchall()
            touched = {(row.topic, row.key) for row in changed if row.key is not None}
            log.execute(queues.PROMOTE_HEADS, scope | {"queues": Json(list(touched))})
            if changed:
                tally.add(len(changed))


def _batches(log: ChangeLog, condition: Sql, scope: dict[str, Any]) -> Iterator[list[Any]]:
    statement = _NEXT_BATCH.format(condition=condition.text)
    parameters = condition.parameters | scope | {"limit": BATCH, "seq": -1, "replay": 0}
    while rows := log.execute(statement, parameters).fetchall():
        yield rows
        parameters |= rows[-1]._asdict()
