-- Whether a stream's slot can still be used, and what follows if it cannot.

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
    -- Writers cache whether a catch-up is due.
    PERFORM outbox._announce_change();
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
