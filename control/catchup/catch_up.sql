-- The relay's bookkeeping of catch-ups and horizons.

-- Generated outboxes share one sequence, so they are merged. Any other goes by its own order.
CREATE FUNCTION outbox._merge_group(outbox oid) RETURNS oid
LANGUAGE sql STABLE
RETURN coalesce((SELECT 0::oid FROM outbox._outboxes WHERE relation = $1 AND generated), $1);

-- The tables that have come since a catch-up of their whole merge group fell due, and before it has its boundary. Left
-- to the WAL, their rows would be overtaken by later ones of the others. Of a CDC table only the first snapshot
-- counts: before any other, the relay goes on reading the WAL.
CREATE VIEW outbox._latecomers AS
    SELECT stream, admission FROM (
        SELECT h.stream, h.admission, h.needs_joined_at,
               first_value(h.needs_joined_at AND (o.cdc IS NOT TRUE OR h.horizon IS NULL AND NOT h.awaits_wal))
                   OVER (PARTITION BY h.stream, outbox._merge_group(h.outbox) ORDER BY h.admission) AS is_group_due
        FROM outbox._horizons h JOIN outbox._outboxes o ON o.relation = h.outbox
        WHERE h.status = 'covered') covered
    WHERE is_group_due AND NOT needs_joined_at;

CREATE FUNCTION outbox._begin_catch_up(slot text)
RETURNS TABLE (merge_group oid, token bigint, leaf oid, cursor text, horizon xid8, started_at text, joined_at text,
               slot_created_at text, file oid, former_types text, only_types text)
LANGUAGE plpgsql AS $$
DECLARE
    stream_name text := outbox._stream_of(slot);
    joining bigint[];
    now text;
    begun oid[];
BEGIN
    -- A table that has joined since the slot was made repeats with those it is merged with. Its rows would
    -- otherwise be left to the WAL, and be overtaken by theirs.
    UPDATE outbox._horizons h
    SET must_repeat = false, pending = true, needs_joined_at = true, slot_created_at = NULL,
        cursor = CASE WHEN must_repeat THEN h.cursor END
    WHERE stream = stream_name
      AND (must_repeat OR status = 'covered' AND outbox NOT IN (SELECT relation FROM outbox._outboxes WHERE cdc)
           AND outbox._merge_group(outbox) IN (SELECT outbox._merge_group(outbox) FROM outbox._horizons
                                               WHERE stream = stream_name AND status = 'covered' AND must_repeat))
      AND NOT EXISTS (SELECT FROM outbox._horizons
                      WHERE stream = stream_name AND status = 'covered' AND pending AND must_repeat);

    -- No lock keeps a further table from coming while the boundary is taken.
    LOOP
        UPDATE outbox._horizons SET pending = true, needs_joined_at = true
        WHERE admission IN (SELECT admission FROM outbox._latecomers WHERE stream = stream_name);
        WITH noted AS (
            UPDATE outbox._horizons h SET file = pg_relation_filenode(h.leaf)
            WHERE stream = stream_name AND status = 'covered' AND needs_joined_at RETURNING admission)
        SELECT array_agg(admission) INTO joining FROM noted;
        now := outbox._boundary_now();
        EXIT WHEN NOT EXISTS (SELECT FROM outbox._latecomers WHERE stream = stream_name);
    END LOOP;
    -- Other tables may have events that only the WAL still holds, so there duplicates are the lesser evil.
    -- The first snapshot of a CDC table makes all earlier changes needless, if the stream carries it. That holds
    -- for all its partitions or for none: of a row that has moved between two, only the delete might be sent.
    begun := ARRAY(SELECT DISTINCT outbox FROM outbox._horizons h
                   WHERE stream = stream_name AND (h.horizon IS NOT NULL OR status <> 'covered'));
    UPDATE outbox._horizons h
    SET needs_joined_at = false, joined_at = now,
        caught_up_to = (
            SELECT CASE WHEN o.append_only THEN now
                        WHEN o.cdc AND h.outbox <> ALL (begun) AND 'insert' = ANY (o.operations)
                             AND outbox._matches(outbox._expand_event_type(o.event_type, 'snapshot'), s.event_types)
                            THEN now
                        WHEN o.cdc THEN h.caught_up_to END
            FROM outbox._outboxes o, outbox._streams s WHERE o.relation = h.outbox AND s.name = h.stream)
    WHERE admission = ANY (joining);

    RETURN QUERY
        SELECT outbox._merge_group(h.outbox), h.admission, h.leaf, encode(h.cursor, 'hex'), h.horizon, h.started_at,
               h.joined_at, h.slot_created_at, h.file, NULL, outbox._types_before_gain(h.stream, h.leaf)
        FROM outbox._horizons h
        WHERE stream = stream_name AND status = 'covered' AND pending AND NOT needs_joined_at AND NOT awaits_wal
          AND NOT outbox._is_gaining_types(stream_name)
        ORDER BY 1, 3;
END $$;

-- A rewrite hides which of a table's rows came after the boundary. Sent now, they would overtake rows of the
-- tables merged with it that are left to the WAL. So all of these start again, from one new boundary.
-- A CDC table goes on: the WAL has every later change, and brings each row to its last version.
CREATE FUNCTION outbox._void_catch_up_if_rewritten(admissions bigint[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._horizons
    SET pending = true, needs_joined_at = true, must_repeat = false, slot_created_at = NULL, cursor = NULL
    WHERE status = 'covered' AND (stream, outbox._merge_group(outbox)) = (
        SELECT stream, outbox._merge_group(outbox) FROM outbox._horizons
        WHERE admission = ANY (admissions) AND status = 'covered' AND file <> pg_relation_filenode(leaf)
          AND outbox NOT IN (SELECT relation FROM outbox._outboxes WHERE cdc) LIMIT 1);
    RETURN FOUND;
END $$;

-- A horizon moves together with `started_at`, the boundary at which it was the oldest running transaction. All that
-- committed before is delivered or not wanted. Ids are not in commit order, so by the horizon alone a catch-up could
-- repeat a key's older event without its newer one, whose transaction has the lower id.
CREATE FUNCTION outbox._finish_catch_up(admissions bigint[]) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    UPDATE outbox._horizons
    SET pending = false, cursor = NULL,
        started_at = CASE WHEN outbox._oldest_running(slot_created_at)
                               > greatest(horizon, outbox._oldest_running(joined_at), '0') THEN slot_created_at
                          WHEN outbox._oldest_running(joined_at) > coalesce(horizon, '0') THEN joined_at
                          ELSE started_at END,
        horizon = greatest(horizon, outbox._oldest_running(joined_at), outbox._oldest_running(slot_created_at))
    WHERE admission = ANY (admissions);
END;

-- Returns the rows that a user's transaction is changing, which are left for next time.
CREATE FUNCTION outbox._store_horizon(reached xid8, advanced bigint[], departed bigint[], boundary text)
RETURNS SETOF bigint LANGUAGE plpgsql AS $$
DECLARE
    locked bigint[] := ARRAY(SELECT admission FROM outbox._horizons
                             WHERE admission = ANY (advanced || departed) FOR UPDATE SKIP LOCKED);
    kept text := CASE WHEN boundary IS NOT NULL THEN outbox._keep_boundary(boundary) END;
BEGIN
    UPDATE outbox._horizons SET horizon = reached, started_at = coalesce(kept, started_at)
    WHERE admission = ANY (locked) AND admission = ANY (advanced) AND status = 'covered'
      AND NOT pending AND NOT must_repeat AND (horizon IS NULL OR horizon < reached);
    DELETE FROM outbox._horizons WHERE admission = ANY (locked) AND admission = ANY (departed) AND status = 'left';
    RETURN QUERY
        SELECT admission FROM outbox._horizons
        WHERE admission = ANY (advanced || departed) AND admission <> ALL (locked);
END $$;
