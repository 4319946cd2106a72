-- Whether a stream has yet to send a table's events, which is asked before either is removed.

-- Sees all that has committed. `again` looks only where rows can have come since this statement began.
CREATE FUNCTION outbox._has_rows_from(leaf oid, horizon xid8, again boolean DEFAULT false) RETURNS boolean
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_has_rows_from';

-- A horizon says nothing of the types that its stream has gained.
CREATE FUNCTION outbox._delivered_below(h outbox._horizons) RETURNS xid8
LANGUAGE sql STABLE
RETURN coalesce(CASE WHEN NOT outbox._awaits_gain((h).stream, (h).leaf) THEN (h).horizon END, '0');

-- Of one outbox, or with NULL of all. When it cannot tell, it says yes.
CREATE FUNCTION outbox._has_undelivered(state outbox._live_states, relation regclass) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    leaf record;
    relay_state text := (SELECT s.state FROM outbox.status s WHERE s.stream = state.stream);
    -- The relay's word is exact and usually quick, but it knows nothing of this transaction's events.
    may_ask boolean := relay_state NOT IN ('paused', 'stopped', 'blocked') AND NOT EXISTS (
        SELECT FROM outbox._horizons h
        WHERE h.stream = state.stream AND h.outbox = coalesce(relation, h.outbox) AND outbox._is_written(h.leaf));
    is_settled boolean := may_ask AND relay_state = 'streaming' AND outbox._await_settled(state.slot_name, 5);
BEGIN
    FOR leaf IN
        SELECT h.leaf, h.status = 'left' OR NOT o.append_only AS may_be_only_in_wal,
               h.status = 'unreadable' AS is_passed_over, outbox._delivered_below(h) AS horizon
        FROM outbox._horizons h LEFT JOIN outbox._outboxes o ON o.relation = h.outbox
        WHERE h.stream = state.stream AND h.outbox = coalesce($2, h.outbox)
          AND (is_settled IS NOT TRUE OR h.status = 'unreadable'
               OR h.status = 'covered' AND outbox._awaits_gain(h.stream, h.leaf))
        ORDER BY is_passed_over DESC
    LOOP
        IF leaf.may_be_only_in_wal AND state.slot_is_ready OR outbox._has_rows_from(leaf.leaf, leaf.horizon) THEN
            RETURN leaf.is_passed_over
                OR NOT (may_ask AND relay_state <> 'streaming' AND outbox._await_settled(state.slot_name, 2));
        END IF;
    END LOOP;
    RETURN false;
END $$;

-- `part` is the outbox or one of its partitions. The rows of a CDC table are not events.
CREATE FUNCTION outbox._keep_for_restored_streams(entry outbox._outboxes, part regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    restored text := (SELECT min(name) FROM outbox._streams
                      WHERE outbox._may_hold(entry, event_types) AND entry.cdc IS NOT TRUE
                        AND name NOT IN (SELECT stream FROM outbox._live_states));
BEGIN
    IF restored IS NULL THEN
        RETURN;
    ELSIF EXISTS (SELECT FROM outbox._family(part) member WHERE outbox._has_rows_from(member, '0')) THEN
        PERFORM outbox._fail('55006', format('restored stream "%s" has not sent the rows of %s', restored, part),
            'Call outbox.resume_stream() and wait until outbox.wait_for_delivery() is true, '
            'or give up the events with outbox.drop_stream().');
    END IF;
END $$;

CREATE FUNCTION outbox._require_delivered(relation regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    state outbox._live_states;
BEGIN
    PERFORM outbox._keep_for_restored_streams(o, $1) FROM outbox._outboxes o WHERE o.relation = $1;
    FOR state IN
        SELECT * FROM outbox._live_states t
        WHERE EXISTS (SELECT FROM outbox._horizons h
                      WHERE h.stream = t.stream AND h.outbox = relation AND h.status <> 'left')
    LOOP
        IF outbox._has_undelivered(state, relation) THEN
            PERFORM outbox._fail('55006',
                format('stream "%s" may not have delivered all events of outbox %s', state.stream, relation),
                'Let it run until outbox.wait_for_delivery() is true, or give up the events: '
                'call outbox.drop_event_type() or outbox.unregister() with force => true.');
        END IF;
    END LOOP;
END $$;

-- Tables whose rows from `horizon` on may be in no slot.
CREATE VIEW outbox._due_catch_ups AS
    SELECT stream, leaf, outbox, outbox._delivered_below(h) AS horizon
    FROM outbox._horizons h JOIN outbox._live_states USING (stream)
    WHERE status = 'unreadable' OR status = 'covered' AND (pending OR must_repeat OR outbox._awaits_gain(stream, leaf));

-- Returns what it searched, so that a second call need only look for newer rows there.
CREATE FUNCTION outbox._keep_for_catch_up(part regclass, searched outbox._due_catch_ups[])
RETURNS outbox._due_catch_ups[] LANGUAGE plpgsql AS $$
DECLARE
    behind outbox._due_catch_ups[] := ARRAY(
        SELECT due FROM outbox._due_catch_ups due WHERE leaf IN (SELECT * FROM outbox._family(part)));
BEGIN
    PERFORM outbox._fail('55006',
        format('stream "%s" has yet to catch up on partition %s of outbox %s', due.stream, part, due.outbox::regclass),
        'Let it run until outbox.wait_for_delivery() is true, or give up the events: TRUNCATE the partition.')
    FROM unnest(behind) due WHERE outbox._has_rows_from(due.leaf, due.horizon, due = ANY (searched));
    RETURN behind;
END $$;

-- The WAL keeps the events of a partition that leaves its outbox, except those that only a catch-up would send.
CREATE FUNCTION outbox._require_caught_up(part regclass, is_concurrent boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    entry outbox._outboxes := (SELECT o FROM outbox._leaves l JOIN outbox._outboxes o ON o.relation = l.outbox
                               WHERE l.leaf = part AND o.relation <> part AND o.cdc IS NOT TRUE);
    searched outbox._due_catch_ups[];
    parent regclass;
BEGIN
    IF entry.relation IS NULL THEN
        RETURN;
    END IF;
    PERFORM outbox._keep_for_restored_streams(entry, part);
    -- Writers do not wait for this search, but for a short one under the command's own locks.
    searched := outbox._keep_for_catch_up(part, '{}');
    SELECT inhparent INTO parent FROM pg_inherits WHERE inhrelid = part;
    IF FOUND AND is_concurrent THEN
        RETURN; -- it lets writers in, and asks again when it ends
    ELSIF FOUND THEN
        EXECUTE format('LOCK TABLE ONLY %s', parent);
    END IF;
    PERFORM outbox._lock_table(part, 'AccessExclusiveLock');
    -- From here on, neither a new stream nor a recovery can begin without seeing that the partition has left.
    PERFORM outbox._lock_configuration();
    PERFORM FROM outbox._horizons WHERE leaf IN (SELECT * FROM outbox._family(part)) FOR UPDATE;
    PERFORM outbox._keep_for_restored_streams(entry, part);
    PERFORM outbox._keep_for_catch_up(part, searched);
END $$;

-- A restore is not refused, and its tables are gone by now.
CREATE FUNCTION outbox._warn_of_unguarded_drop(tables oid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM outbox._horizons WHERE leaf = outbox AND leaf = ANY (tables)) THEN
        RAISE WARNING 'dropping an outbox that a stream carries, with any undelivered events'
            USING HINT = 'Unless the extension is restored with it, register the table again.';
    ELSIF EXISTS (SELECT FROM outbox._due_catch_ups WHERE leaf = ANY (tables)) THEN
        RAISE WARNING 'dropping a partition that a stream has yet to catch up on, with any undelivered events'
            USING HINT = 'Its rows are sent if it is restored and attached to its outbox again.';
    END IF;
END $$;
