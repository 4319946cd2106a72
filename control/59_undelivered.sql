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

-- The rows of a CDC table are not events.
CREATE FUNCTION outbox._restored_stream_of(entry outbox._outboxes) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT min(name) FROM outbox._streams
        WHERE outbox._may_hold(entry, event_types) AND (entry).cdc IS NOT TRUE
          AND name NOT IN (SELECT stream FROM outbox._live_states));

-- `part` is the outbox or one of its partitions.
CREATE FUNCTION outbox._keep_for_restored_streams(entry outbox._outboxes, part regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    restored text := outbox._restored_stream_of(entry);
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
