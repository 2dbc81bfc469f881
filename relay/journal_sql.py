"""The statements of a journal's transaction. Rows arrive as JSON, and times as Unix seconds."""

FENCE = "SELECT {schema}.fence(%(token)s, %(epoch)s)"

# A call may start only once its record would survive a crash, or a synchronous failover.
COMMIT_SYNCHRONOUSLY = """
SELECT set_config('synchronous_commit', 'on', true)
WHERE current_setting('synchronous_commit') IN ('off', 'local')
"""

# A receipt speaks only for events written by its time, so a clock that steps back must not
# leave it older than they are.
INSERT_RECEIPTS = """
INSERT INTO {schema}.receipt (destination, lanes, seqs, at, sent, acknowledged_at)
SELECT %(destination)s, lanes, seqs, greatest(clock_timestamp(), %(newest)s::timestamptz), sent,
       to_timestamp(acknowledged_at)
FROM json_to_recordset(%(receipts)s)
    AS given (lanes bigint, seqs int8multirange, sent bigint, acknowledged_at float8)
"""

# Rows take their positions in the order given.
UPSERT_DELIVERIES = """
INSERT INTO {schema}.delivery AS stored (
    seq, destination, replay, lane, topic, key, state, position, due_at, first_attempt_at,
    first_failure_at, tries, attempts, crashes, uncertain, watched, error, response_status,
    response_body)
SELECT seq, %(destination)s, replay, lane, topic, key, state,
       CASE WHEN queued THEN nextval('{schema}.delivery_position') END,
       to_timestamp(due_at), to_timestamp(first_attempt_at), to_timestamp(first_failure_at),
       tries, attempts, crashes, uncertain, watched, error, status, decode(body, 'hex')
FROM json_to_recordset(%(rows)s) AS given (
    seq bigint, replay bigint, lane smallint, topic text, key text, state text, queued boolean,
    due_at float8, first_attempt_at float8, first_failure_at float8, tries integer,
    attempts integer, crashes integer, uncertain boolean, watched boolean, error text,
    status integer, body text)
ON CONFLICT (seq, destination, replay) DO UPDATE SET
    state = excluded.state,
    position = CASE WHEN excluded.position IS NOT NULL
                    THEN coalesce(stored.position, excluded.position) END,
    due_at = excluded.due_at, first_attempt_at = excluded.first_attempt_at,
    first_failure_at = excluded.first_failure_at,
    tries = excluded.tries, attempts = excluded.attempts, crashes = excluded.crashes,
    uncertain = excluded.uncertain, watched = excluded.watched, error = excluded.error,
    response_status = excluded.response_status, response_body = excluded.response_body,
    updated_at = excluded.updated_at
WHERE stored.state <> 'sent' AND (stored.state <> 'discarded' OR excluded.state = 'sent')
"""

# The one write that needs no lease. It does what an operator's `resolve` would, to rows that no
# relay is working on, and goes by the event's id because a `seq` can be reissued after a failover.
SALVAGE = """
UPDATE {schema}.delivery v SET
    state = 'sent', position = NULL, due_at = NULL, error = NULL, updated_at = now(),
    response_status = given.status, response_body = decode(given.body, 'hex')
FROM json_to_recordset(%(rows)s) AS given (id uuid, status integer, body text)
JOIN {schema}.event e USING (id)
WHERE v.seq = e.seq AND v.destination = %(destination)s AND v.replay = 0
  AND v.state IN ('sending', 'in_doubt') AND (v.state = 'in_doubt' OR NOT EXISTS (
      SELECT FROM {schema}.lane JOIN {schema}.lease ON token = owner
      WHERE lane.destination = v.destination AND lane.lane = v.lane))
"""

INSERT_ATTEMPTS = """
INSERT INTO {schema}.attempt (
    seq, destination, replay, at, outcome, reason, response_status, response_body)
SELECT seq, %(destination)s, replay, to_timestamp(at), outcome, error, status, decode(body, 'hex')
FROM json_to_recordset(%(attempts)s) AS given (
    seq bigint, replay bigint, at float8, outcome text, error text, status integer, body text)
"""

_REPLAYED = """json_to_recordset(%(replayed)s)
    AS done (replay bigint, reach bigint, seqs int8multirange)"""

SUBTRACT_REPLAYED = f"""
UPDATE {{schema}}.replay_part part SET seqs = part.seqs - done.seqs
FROM {_REPLAYED}
WHERE part.replay = done.replay AND part.part <= done.reach AND part.seqs && done.seqs
"""

DELETE_EMPTY_PARTS = f"""
DELETE FROM {{schema}}.replay_part part USING {_REPLAYED}
WHERE part.replay = done.replay AND part.part <= done.reach AND isempty(part.seqs)
"""
