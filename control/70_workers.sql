-- What schedulers and relays read and write. They name a stream by its slot, so the relay of a dropped
-- stream cannot touch a new one of the same name.

CREATE VIEW outbox._assignments AS
    SELECT name AS stream, slot_name, owner::oid, revision, NOT paused AND stop_reason IS NULL AS runnable,
           delivered, filtered, dead_lettered, skipped
    FROM outbox._stream_overview WHERE slot_name IS NOT NULL;

CREATE VIEW outbox._relay_settings AS
    SELECT s.name AS stream, s.slot_name, s.revision, k.kind AS sink_kind, k.options AS sink_options,
           s.options ->> 'batch_size' AS batch_size, array_to_string(s.event_types, ',') AS event_types,
           coalesce(s.format, outbox._default_format(k.kind)) AS format,
           s.options - outbox._stream_option_names() AS format_options,
           s.topic, s.filter, s.on_error, s.options ->> 'dead_letter_topic' AS dead_letter_topic,
           s.skip_id, s.skip_reason
    FROM outbox._stream_overview s JOIN outbox._sinks k ON k.name = s.sink
    WHERE NOT s.paused AND s.stop_reason IS NULL;

CREATE VIEW outbox._table_policies AS
    SELECT t.stream, t.outbox::oid, coalesce(overrides ->> 'filter', s.filter) AS filter,
           coalesce(overrides ->> 'on_error', s.on_error) AS on_error,
           coalesce(overrides ->> 'dead_letter_topic', s.options ->> 'dead_letter_topic') AS dead_letter_topic
    FROM outbox._stream_tables t JOIN outbox._streams s ON s.name = t.stream;

CREATE VIEW outbox._relay_leaves AS
    SELECT t.slot_name, h.leaf, h.outbox, h.admission, h.status = 'left' AS has_left,
           (h.pending OR h.must_repeat) AND h.status = 'covered' AS pending, h.awaits_wal,
           h.caught_up_to, h.widened_at, h.former_types, c.relfilenode AS current_file,
           CASE WHEN h.status = 'covered' AND c.relpersistence <> 'p' THEN h.leaf::regclass END AS unlogged
    FROM outbox._stream_states t JOIN outbox._horizons h USING (stream) LEFT JOIN pg_class c ON c.oid = h.leaf
    WHERE h.status <> 'unreadable';

CREATE FUNCTION outbox._stream_of(slot text) RETURNS text
LANGUAGE sql STABLE RETURN (SELECT stream FROM outbox._stream_states WHERE slot_name = slot);

-- The relay chooses its next scan by these. A commit can outdate them, so the statement that hands out a scan's
-- tables checks the order again, and hands out none if it is another scan's turn.
CREATE FUNCTION outbox._requests(slot text, read_to pg_lsn, OUT has_dead_letters boolean, OUT has_replays boolean,
                                 OUT is_gaining_types boolean)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT EXISTS (SELECT FROM outbox._dead_letters
                   WHERE stream = outbox._stream_of(slot) AND (to_forward OR redrive_request IS NOT NULL)),
           EXISTS (SELECT FROM outbox._due_replays WHERE stream = outbox._stream_of(slot) AND due_at <= read_to),
           outbox._is_gaining_types(outbox._stream_of(slot));
END;

CREATE FUNCTION outbox._timeline() RETURNS text
LANGUAGE sql RETURN left(pg_walfile_name(pg_current_wal_insert_lsn()), 8);

-- NULL if the slot still has every change that the stream has not settled. A server that is primary again
-- may still have its old slot, whose catalog rows the other primary has vacuumed away.
CREATE FUNCTION outbox._slot_loss(state outbox._stream_states) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT CASE WHEN s.slot_name IS NULL THEN 'is gone'
                    WHEN wal_status = 'lost' THEN 'was invalidated'
                    WHEN plugin IS DISTINCT FROM 'pg_outbox' OR datoid <> (state).database THEN 'was replaced'
                    WHEN confirmed_flush_lsn < (state).slot_start
                      OR (state).timeline <> outbox._timeline() AND NOT to_jsonb(s) @> '{"synced": true}'
                        THEN 'was left behind by a failover'
                    WHEN confirmed_flush_lsn > (state).released_at THEN 'was moved by another client' END
        FROM (SELECT) one LEFT JOIN pg_replication_slots s ON s.slot_name = (state).slot_name);

-- NULL if the stream may recover from a lost slot by itself.
CREATE FUNCTION outbox._recovery_objection(stream_name text) RETURNS text
LANGUAGE sql STABLE
RETURN coalesce(
    (SELECT format('events may be missing whose rows have since been updated, deleted or dropped, in %s',
                   string_agg(DISTINCT CASE WHEN o.relation IS NULL THEN 'an outbox that is gone'
                                            ELSE o.relation::text END, ', '))
     FROM outbox._horizons h LEFT JOIN outbox._outboxes o ON o.relation = h.outbox
     WHERE h.stream = stream_name AND (h.status = 'left' OR h.status = 'covered' AND NOT o.append_only)
     HAVING count(*) > 0),
    (SELECT 'on_slot_loss is "stop"' FROM outbox._streams
     WHERE name = stream_name AND options ->> 'on_slot_loss' = 'stop'));

-- Decides whether a starting relay can use its slot. If not, it prepares every table's catch-up.
CREATE FUNCTION outbox._inspect_slot(slot text, OUT usable boolean, OUT must_stop boolean, OUT notice text)
LANGUAGE plpgsql AS $$
DECLARE
    state outbox._stream_states;
    loss text;
    objection text;
BEGIN
    SELECT * INTO state FROM outbox._stream_states WHERE slot_name = slot FOR NO KEY UPDATE;
    loss := CASE WHEN state.slot_is_ready THEN outbox._slot_loss(state) END;
    IF loss IS NOT NULL THEN
        -- An open transaction may be taking a table away, whose events only the slot had.
        PERFORM FROM outbox._horizons WHERE stream = state.stream FOR UPDATE;
        objection := outbox._recovery_objection(state.stream);
    END IF;
    usable := coalesce(state.slot_is_ready AND loss IS NULL, false);
    must_stop := state.stream IS NULL OR objection IS NOT NULL;
    notice := 'its replication slot ' || loss || CASE
        WHEN must_stop THEN format(', and %s. To go on with the rows that are in its outboxes, '
                                   'run SELECT outbox.resume_stream(%L)', objection, state.stream)
        ELSE '; recovering from the rows in its outboxes' END;
    IF usable THEN
        UPDATE outbox._stream_states SET timeline = outbox._timeline() WHERE slot_name = slot;
        RETURN;
    END IF;

    UPDATE outbox._stream_states
    SET slot_is_ready = false, released_at = NULL, settled = NULL, stop_reason = CASE WHEN must_stop THEN notice END
    WHERE slot_name = slot;
    DELETE FROM outbox._horizons WHERE stream = state.stream AND status = 'left';
    -- Starting over each time, a catch-up that outlasts max_slot_wal_keep_size would never end.
    IF EXISTS (SELECT FROM outbox._horizons
               WHERE stream = state.stream AND status = 'covered' AND cursor IS NOT NULL) THEN
        UPDATE outbox._horizons SET must_repeat = true, awaits_wal = false WHERE stream = state.stream;
        RETURN;
    END IF;
    -- The file is noted before the slot's start, so that a rewrite at any later time shows.
    UPDATE outbox._horizons
    SET pending = true, joined_at = NULL, slot_created_at = NULL, file = pg_relation_filenode(leaf),
        needs_joined_at = false, caught_up_to = NULL, cursor = NULL, must_repeat = false,
        -- A new slot has none of the awaited changes. One that is taken over may.
        awaits_wal = awaits_wal AND EXISTS (SELECT FROM outbox._takeovers WHERE stream = state.stream)
    WHERE stream = state.stream;
END $$;

-- Until the relay has the slot, another client can move it. False leaves that to the next inspection.
CREATE FUNCTION outbox._slot_acquired(slot text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._stream_states t SET released_at = NULL WHERE slot_name = slot AND outbox._slot_loss(t) IS NULL;
    RETURN FOUND;
END $$;

CREATE FUNCTION outbox._slot_created(slot text, boundary text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._stream_states
    SET slot_is_ready = true, timeline = outbox._timeline(),
        slot_start = (SELECT confirmed_flush_lsn FROM pg_replication_slots s WHERE s.slot_name = slot)
    WHERE slot_name = slot;
    -- A table that joined meanwhile waits for the repeat too, or its rows would overtake those of the others.
    -- One that awaits the WAL is merged with none, and its changes may be in the new slot.
    UPDATE outbox._horizons h SET must_repeat = true
    WHERE stream = outbox._stream_of(slot) AND NOT awaits_wal
      AND EXISTS (SELECT FROM outbox._horizons o WHERE o.stream = h.stream AND o.must_repeat);
    UPDATE outbox._horizons SET pending = true, slot_created_at = boundary
    WHERE stream = outbox._stream_of(slot) AND NOT must_repeat;
END $$;

-- Generated outboxes share one sequence, so they are merged. Any other goes by its own order.
CREATE FUNCTION outbox._merge_group(outbox oid) RETURNS oid
LANGUAGE sql STABLE
RETURN coalesce((SELECT 0::oid FROM outbox._outboxes WHERE relation = $1 AND generated), $1);

CREATE FUNCTION outbox._begin_catch_up(slot text)
RETURNS TABLE (merge_group oid, token bigint, leaf oid, cursor text, horizon xid8, started_at text, joined_at text,
               slot_created_at text, file oid, former_types text, only_types text)
LANGUAGE plpgsql AS $$
DECLARE
    stream_name text := outbox._stream_of(slot);
    joining bigint[];
    now text;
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

    WITH noted AS (
        UPDATE outbox._horizons h SET file = pg_relation_filenode(h.leaf)
        WHERE stream = stream_name AND status = 'covered' AND needs_joined_at RETURNING admission)
    SELECT array_agg(admission) INTO joining FROM noted;
    now := outbox._boundary_now();
    -- Other tables may have events that only the WAL still holds, so there duplicates are the lesser evil.
    -- The first snapshot of a CDC table makes all earlier changes needless, if the stream carries it.
    UPDATE outbox._horizons h
    SET needs_joined_at = false, joined_at = now,
        caught_up_to = (
            SELECT CASE WHEN o.append_only THEN now
                        WHEN o.cdc AND h.horizon IS NULL AND 'insert' = ANY (o.operations)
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

CREATE FUNCTION outbox._finish_catch_up(admissions bigint[]) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    UPDATE outbox._horizons
    SET pending = false, cursor = NULL,
        horizon = greatest(horizon, outbox._oldest_running(joined_at), outbox._oldest_running(slot_created_at))
    WHERE admission = ANY (admissions);
END;

-- Returns the rows that a user's transaction is changing, which are left for next time.
CREATE FUNCTION outbox._store_horizon(reached xid8, advanced bigint[], departed bigint[]) RETURNS SETOF bigint
LANGUAGE plpgsql AS $$
DECLARE
    locked bigint[] := ARRAY(SELECT admission FROM outbox._horizons
                             WHERE admission = ANY (advanced || departed) FOR UPDATE SKIP LOCKED);
BEGIN
    UPDATE outbox._horizons SET horizon = reached
    WHERE admission = ANY (locked) AND admission = ANY (advanced) AND status = 'covered'
      AND NOT pending AND NOT must_repeat AND (horizon IS NULL OR horizon < reached);
    DELETE FROM outbox._horizons WHERE admission = ANY (locked) AND admission = ANY (departed) AND status = 'left';
    RETURN QUERY
        SELECT admission FROM outbox._horizons
        WHERE admission = ANY (advanced || departed) AND admission <> ALL (locked);
END $$;
