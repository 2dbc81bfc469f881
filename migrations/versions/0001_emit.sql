-- The writer for triggers and other languages. Its rules, ids, lanes and lock numbers must match
-- schemas/event.py and outbox/rows.py.
CREATE FUNCTION {schema}.emit(
    topic text, payload bytea, key text DEFAULT NULL, type text DEFAULT NULL,
    headers jsonb DEFAULT NULL, idempotency_key text DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, lock_key boolean DEFAULT false,
    content_type text DEFAULT NULL, dataschema text DEFAULT NULL,
    traceparent text DEFAULT NULL, tracestate text DEFAULT NULL,
    max_payload_bytes integer DEFAULT 1000000
) RETURNS uuid LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    control CONSTANT text := E'[\\x01-\\x1f\\x7f]';
    problem text;
    id_bytes bytea;
    event_id uuid;
    parsed json;
BEGIN
    -- Each transaction compiles anew the expressions that it reaches, so rare ones stand apart.
    problem := CASE
        WHEN topic IS NULL OR topic COLLATE "C" !~ '^[A-Za-z0-9._-]+$' OR length(topic) > 249
                OR topic IN ('.', '..')
            THEN 'The topic must be 1 to 249 letters, digits, dots, underscores and hyphens.'
        WHEN octet_length(key) > 1024
            THEN 'The key is over the limit of 1,024 bytes. Use a hash of it.'
        WHEN lock_key AND key IS NULL
            THEN 'lock_key needs a key to lock. Pass key as well.'
        WHEN octet_length(type) NOT BETWEEN 1 AND 255 OR type ~ control
            THEN 'The type must have 1 to 255 bytes and no control character, or be NULL.'
        WHEN octet_length(content_type) NOT BETWEEN 1 AND 255 OR content_type ~ control
            THEN 'The content_type must have 1 to 255 bytes and no control character, or be NULL.'
    END;
    IF octet_length(payload) > least(coalesce(max_payload_bytes, 1000000), 67108864) THEN
        problem := format('The payload has %s bytes and the limit is %s. Store it elsewhere and '
                          'emit a reference, or raise max_payload_bytes.', octet_length(payload),
                          least(coalesce(max_payload_bytes, 1000000), 67108864));
    END IF;
    IF num_nonnulls(idempotency_key, dataschema, traceparent, tracestate, deliver_at, headers) > 0
    THEN
        problem := coalesce(problem, CASE
            WHEN octet_length(idempotency_key) NOT BETWEEN 1 AND 1024
                THEN 'The idempotency_key must have 1 to 1,024 bytes, or be NULL.'
            WHEN octet_length(dataschema) NOT BETWEEN 1 AND 1024 OR dataschema ~ control
                THEN 'The dataschema must have 1 to 1,024 bytes and no control character, '
                     'or be NULL.'
            WHEN traceparent !~ '^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$'
                THEN 'The traceparent must be in the W3C Trace Context form, or be NULL.'
            WHEN octet_length(tracestate) > 1024 OR tracestate ~ control
                THEN 'The tracestate must have at most 1,024 bytes and no control character.'
            WHEN deliver_at < '1970-01-01Z' OR deliver_at >= '9999-01-01Z'
                THEN 'deliver_at must lie in the years 1970 to 9998.'
            WHEN jsonb_typeof(headers) <> 'object'
                THEN 'The headers must be a JSON object of strings.'
        END);
    END IF;
    IF problem IS NULL AND headers IS NOT NULL THEN
        SELECT CASE
            WHEN count(*) > 64 OR sum(octet_length(h.name) + octet_length(h.value #>> '{}')) > 16384
                THEN 'The headers are over the limit of 64, or of 16,384 bytes. '
                     'Move some into the payload.'
            ELSE min(CASE
                WHEN h.name COLLATE "C" !~ '^[A-Za-z0-9!#$%&''*+.^_`|~-]+$'
                    THEN format('%L cannot be a header name. Use letters, digits and hyphens.',
                                left(h.name, 80))
                WHEN h.name COLLATE "C" ~* '^((ce|webhook|outbox|proxy)[-_].*'
                        '|content[-_](type|length|encoding)|transfer[-_]encoding'
                        '|idempotency[-_]key|keep[-_]alive|authorization|connection|cookie'
                        '|expect|host|te|trailer|upgrade|traceparent|tracestate)$'
                    THEN format('The header %L is reserved for the relay and its protocols. '
                                'Give yours another name.', left(h.name, 80))
                WHEN jsonb_typeof(h.value) <> 'string' OR h.value #>> '{}' ~ control
                    THEN format('The header %L must be a string with no control character.',
                                left(h.name, 80))
            END)
        END INTO problem
        FROM jsonb_each(headers) AS h (name, value);
    END IF;
    IF problem IS NOT NULL THEN
        RAISE EXCEPTION USING MESSAGE = problem, ERRCODE = 'invalid_parameter_value';
    END IF;

    -- Envelopes embed a JSON payload unparsed, so anything else could rewrite them.
    IF content_type = 'application/json' THEN
        parsed := convert_from(payload, 'UTF8')::json;
    END IF;

    IF idempotency_key IS NULL THEN
        -- The time in milliseconds, and two bits that turn version 4 into 7.
        id_bytes := set_bit(set_bit(overlay(uuid_send(gen_random_uuid()) PLACING substring(
            int8send(floor(date_part('epoch', clock_timestamp()) * 1000)::bigint) FROM 3) FROM 1),
            52, 1), 53, 1);
    ELSE
        id_bytes := substring(sha256(convert_to(topic || ' ' || idempotency_key, 'UTF8')) FOR 16);
        id_bytes := set_byte(id_bytes, 6, (get_byte(id_bytes, 6) & 15) | 128);
        id_bytes := set_byte(id_bytes, 8, (get_byte(id_bytes, 8) & 63) | 128);
    END IF;
    event_id := encode(id_bytes, 'hex');

    IF lock_key THEN
        PERFORM pg_advisory_xact_lock(('x' || left(
            encode(sha256(convert_to(topic || ' ' || key, 'UTF8')), 'hex'), 16))::bit(64)::bigint);
    END IF;

    INSERT INTO {schema}.event (id, lane, topic, key, type, content_type, dataschema,
                                traceparent, tracestate, headers, deliver_at, payload)
    VALUES (
        event_id,
        coalesce(get_byte(sha256(convert_to(key, 'UTF8')), 0), get_byte(id_bytes, 15)) % 32,
        topic, key, type,
        coalesce(content_type, CASE WHEN payload IS NOT NULL THEN 'application/octet-stream' END),
        dataschema, traceparent, tracestate, nullif(headers, '{}')::json, deliver_at, payload)
    ON CONFLICT ON CONSTRAINT event_id_key DO NOTHING;
    RETURN event_id;
END
$$;

-- An untyped literal or parameter resolves to this form.
CREATE FUNCTION {schema}.emit(
    topic text, payload text, key text DEFAULT NULL, type text DEFAULT NULL,
    headers jsonb DEFAULT NULL, idempotency_key text DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, lock_key boolean DEFAULT false,
    content_type text DEFAULT NULL, dataschema text DEFAULT NULL,
    traceparent text DEFAULT NULL, tracestate text DEFAULT NULL,
    max_payload_bytes integer DEFAULT 1000000
) RETURNS uuid LANGUAGE sql AS $$
    SELECT {schema}.emit(
        topic, convert_to(payload, 'UTF8'), key, type, headers, idempotency_key,
        deliver_at, lock_key,
        coalesce(content_type, CASE WHEN payload IS NOT NULL THEN 'application/json' END),
        dataschema, traceparent, tracestate, max_payload_bytes)
$$;

CREATE FUNCTION {schema}.emit(
    topic text, payload json, key text DEFAULT NULL, type text DEFAULT NULL,
    headers jsonb DEFAULT NULL, idempotency_key text DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, lock_key boolean DEFAULT false,
    content_type text DEFAULT NULL, dataschema text DEFAULT NULL,
    traceparent text DEFAULT NULL, tracestate text DEFAULT NULL,
    max_payload_bytes integer DEFAULT 1000000
) RETURNS uuid LANGUAGE sql AS $$
    SELECT {schema}.emit(
        topic, convert_to(payload::text, 'UTF8'), key, type, headers, idempotency_key,
        deliver_at, lock_key,
        coalesce(content_type, CASE WHEN payload IS NOT NULL THEN 'application/json' END),
        dataschema, traceparent, tracestate, max_payload_bytes)
$$;

CREATE FUNCTION {schema}.emit(
    topic text, payload jsonb, key text DEFAULT NULL, type text DEFAULT NULL,
    headers jsonb DEFAULT NULL, idempotency_key text DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, lock_key boolean DEFAULT false,
    content_type text DEFAULT NULL, dataschema text DEFAULT NULL,
    traceparent text DEFAULT NULL, tracestate text DEFAULT NULL,
    max_payload_bytes integer DEFAULT 1000000
) RETURNS uuid LANGUAGE sql AS $$
    SELECT {schema}.emit(
        topic, convert_to(payload::text, 'UTF8'), key, type, headers, idempotency_key,
        deliver_at, lock_key,
        coalesce(content_type, CASE WHEN payload IS NOT NULL THEN 'application/json' END),
        dataschema, traceparent, tracestate, max_payload_bytes)
$$;
