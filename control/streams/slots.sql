-- Whether a stream's slot can still be used, and what follows if it cannot.
--
-- A relay moves its slot only to a position that it has committed as `settled_to`. So a slot that stands beyond that
-- was moved by someone else, and one that does not still has every unsettled change, whoever copied it here.

-- NULL if the slot's position is in order. On a later timeline the relay examines more: see bgworker/slot/inherited_slot.hpp.
-- A position that an earlier timeline stored lies before the switch point, so a slot beyond that point is refused too.
CREATE FUNCTION outbox._slot_loss(state outbox._stream_states) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT CASE WHEN s.slot_name IS NULL THEN 'is gone'
                    WHEN wal_status = 'lost' THEN 'was invalidated'
                    WHEN plugin IS DISTINCT FROM 'pg_outbox' OR datoid <> (state).database THEN 'was replaced'
                    WHEN confirmed_flush_lsn IS NULL THEN 'was replaced'
                    WHEN confirmed_flush_lsn < (state).slot_start THEN 'was left behind by a failover'
                    WHEN (state).timeline = outbox._timeline() THEN
                        CASE WHEN confirmed_flush_lsn > (state).settled_to THEN 'was moved by another client' END
                    WHEN confirmed_flush_lsn > (state).settled_to THEN 'is ahead of the stream after a failover'
                    WHEN (state).settled_to IS NULL AND NOT to_jsonb(s) @> '{"synced": true}'
                        THEN 'was left behind by a failover' END
        FROM (SELECT) one LEFT JOIN pg_replication_slots s ON s.slot_name = (state).slot_name);

-- Slots that this server has from before its promotion, and whose position is in order.
CREATE VIEW outbox._inherited_slots AS
    SELECT t.slot_name, coalesce(t.settled_to, s.confirmed_flush_lsn) AS settled_to,
           CASE WHEN age(t.catalog_xmin) < age(s.catalog_xmin) THEN t.catalog_xmin ELSE s.catalog_xmin END
               AS catalog_xmin
    FROM outbox._stream_states t JOIN pg_replication_slots s ON s.slot_name = t.slot_name
    WHERE slot_is_ready AND timeline IS DISTINCT FROM outbox._timeline() AND outbox._slot_loss(t) IS NULL;

-- The relay queues a catch-up of every table once it knows where its next slot starts.
CREATE FUNCTION outbox._go_without_slot(stream_name text) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    UPDATE outbox._stream_states SET slot_is_ready = false, settled = NULL WHERE stream = stream_name;
    SELECT outbox._announce_change(); -- writers cache whether a catch-up is due
END;

-- Decides whether the stream can use its slot. If not, it stops the stream where a recovery may miss
-- events. `flaw` is what the caller has found wrong with an inherited slot.
CREATE FUNCTION outbox._inspect_slot(slot text, flaw text, OUT usable boolean, OUT must_stop boolean,
                                     OUT needs_wal boolean, OUT warning text)
LANGUAGE plpgsql AS $$
DECLARE
    state outbox._stream_states;
    loss text;
    objection text;
    notice text;
BEGIN
    SELECT * INTO state FROM outbox._stream_states WHERE slot_name = slot FOR NO KEY UPDATE;
    loss := CASE WHEN state.slot_is_ready THEN coalesce(outbox._slot_loss(state), flaw) END;
    usable := coalesce(state.slot_is_ready AND loss IS NULL, false);
    IF loss IS NOT NULL THEN
        -- An open transaction may be taking a table away, whose events only the slot had.
        PERFORM outbox._lock_outboxes(ARRAY(SELECT outbox FROM outbox._stream_outboxes WHERE stream = state.stream));
        objection := outbox._need_of_wal(state);
        notice := 'its replication slot ' || loss
               || coalesce(', and ' || objection, '; recovering from the rows in its outboxes');
    END IF;
    IF objection IS NOT NULL THEN
        notice := concat(notice, '. The gap begins at WAL position ' || coalesce(state.settled_to, state.slot_start));
    END IF;

    UPDATE outbox._stream_states
    SET timeline = CASE WHEN slot_start IS NOT NULL THEN outbox._timeline() END,
        gap = coalesce(gap, CASE WHEN objection IS NOT NULL THEN notice END)
    WHERE slot_name = slot RETURNING * INTO state;
    warning := format('pg_outbox stream "%s": ', state.stream) || notice;
    must_stop := state.stream IS NULL OR state.gap IS NOT NULL;
    IF NOT usable THEN
        PERFORM outbox._go_without_slot(state.stream);
    END IF;
    needs_wal := state.gap IS NOT NULL OR outbox._need_of_wal(state) IS NOT NULL;
END $$;

-- Until the relay has the slot, another client can move it. No row leaves that to the next inspection.
CREATE FUNCTION outbox._slot_acquired(slot text) RETURNS TABLE (settled_to pg_lsn, catalog_xmin xid)
LANGUAGE sql
BEGIN ATOMIC
    UPDATE outbox._stream_states t
    SET settled_to = coalesce(t.settled_to,
                              (SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = slot))
    WHERE slot_name = slot AND slot_is_ready AND NOT gives_up_slot AND outbox._slot_loss(t) IS NULL
    RETURNING t.settled_to, t.catalog_xmin;
END;

-- The caller holds a slot that it has just made or copied.
CREATE FUNCTION outbox._start_from_slot(slot text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._stream_states t
    SET slot_is_ready = true, gives_up_slot = false, timeline = outbox._timeline(), slot_start = s.confirmed_flush_lsn,
        settled_to = s.confirmed_flush_lsn, catalog_xmin = s.catalog_xmin
    FROM pg_replication_slots s WHERE t.slot_name = slot AND s.slot_name = slot;
    PERFORM outbox._announce_change();
END $$;
