-- The WAL keeps the events of a table that leaves its outbox, except those that only a catch-up would send.
--
-- A command is checked twice. Before it, the rows can still be searched, but a catch-up can become due while it waits
-- for its locks. After it, nothing can change until it commits.

-- Tables whose rows from `horizon` on may be in no slot.
CREATE VIEW outbox._due_catch_ups AS
    SELECT stream, leaf, outbox, outbox._delivered_below(h) AS horizon
    FROM outbox._horizons h JOIN outbox._live_states USING (stream)
    WHERE outbox NOT IN (SELECT relation FROM outbox._outboxes WHERE cdc)
      AND (status = 'unreadable'
           OR status = 'covered'
              AND (NOT slot_is_ready OR pending OR must_repeat OR outbox._awaits_gain(stream, leaf)));

CREATE FUNCTION outbox._catch_ups_of(part regclass) RETURNS outbox._due_catch_ups[]
LANGUAGE sql STABLE
RETURN ARRAY(SELECT due FROM outbox._due_catch_ups due WHERE leaf IN (SELECT * FROM outbox._family(part)));

-- What was `searched` before is only searched for newer rows.
CREATE FUNCTION outbox._keep_for_catch_up(behind outbox._due_catch_ups[], searched outbox._due_catch_ups[] DEFAULT '{}')
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._fail('55006',
        format('stream "%s" has yet to catch up on partition %s of outbox %s',
               due.stream, due.leaf::regclass, due.outbox::regclass),
        'Let it run until outbox.wait_for_delivery() is true, or give up the events: TRUNCATE the partition.')
    FROM unnest(behind) due WHERE outbox._has_rows_from(due.leaf, due.horizon, due = ANY (searched));
END $$;

-- What the first check tells the second: the table is locked, and has no row from `horizon` on. A mark in
-- outbox._horizons would hold a row's lock while the command waits for its other tables.
CREATE TABLE outbox._clearances (
    leaf       oid,
    horizon    xid8,
    cleared_by xid8 DEFAULT pg_current_xact_id(),
    PRIMARY KEY (leaf, horizon, cleared_by)
);

CREATE FUNCTION outbox._clear_to_leave(behind outbox._due_catch_ups[]) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO outbox._clearances SELECT leaf, horizon FROM unnest(behind) ON CONFLICT DO NOTHING;
END;

-- Takes no lock while the streams are up to date, so that the command takes its own in the user's order.
CREATE FUNCTION outbox._require_caught_up(part regclass, is_concurrent boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    entry outbox._outboxes := (SELECT o FROM outbox._leaves l JOIN outbox._outboxes o ON o.relation = l.outbox
                               WHERE l.leaf = part AND o.relation <> part);
    searched outbox._due_catch_ups[] := outbox._catch_ups_of(part);
    behind outbox._due_catch_ups[];
BEGIN
    IF entry.relation IS NULL OR cardinality(searched) = 0 AND outbox._restored_stream_of(entry) IS NULL THEN
        RETURN;
    END IF;
    -- Writers do not wait for this search, but for a short one under the command's own locks.
    PERFORM outbox._keep_for_restored_streams(entry, part), outbox._keep_for_catch_up(searched);
    IF is_concurrent THEN
        RETURN;
    END IF;
    PERFORM outbox._lock_table(inhparent, 'AccessExclusiveLock', alone => true) FROM pg_inherits WHERE inhrelid = part;
    PERFORM outbox._lock_table(part, 'AccessExclusiveLock');
    behind := outbox._catch_ups_of(part);
    PERFORM outbox._keep_for_restored_streams(entry, part), outbox._keep_for_catch_up(behind, searched);
    PERFORM outbox._clear_to_leave(behind);
END $$;

-- From here on, neither a new stream nor a recovery can begin without seeing that the tables have left.
CREATE FUNCTION outbox._uncleared_catch_ups(tables oid[]) RETURNS outbox._due_catch_ups[]
LANGUAGE plpgsql AS $$
DECLARE
    uncleared outbox._due_catch_ups[];
BEGIN
    PERFORM outbox._lock_configuration();
    PERFORM FROM outbox._horizons WHERE leaf = ANY (tables) FOR UPDATE;
    uncleared := ARRAY(
        SELECT due FROM outbox._due_catch_ups due
        WHERE leaf = ANY (tables) AND NOT EXISTS (
            SELECT FROM outbox._clearances c
            WHERE c.leaf = due.leaf AND c.horizon <= due.horizon AND cleared_by = pg_current_xact_id()));
    DELETE FROM outbox._clearances WHERE leaf = ANY (tables) OR cleared_by <> pg_current_xact_id();
    RETURN uncleared;
END $$;

CREATE FUNCTION outbox._refuse_unseen_leaves(tables oid[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF EXISTS (SELECT FROM outbox._leaves WHERE leaf = ANY (tables)) THEN
        RAISE 'a table that this removes has joined an outbox since the transaction''s snapshot'
            USING ERRCODE = '40001', HINT = 'Run the transaction again.';
    END IF;
END $$;

-- For tables that are in no outbox, as far as this transaction sees. `tables` is an expression.
CREATE FUNCTION outbox._require_still_outside(tables text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        PERFORM outbox._check_latest(format('_refuse_unseen_leaves(%s)', tables));
    END IF;
END $$;

-- By OID: a concurrent detach holds no lock while it waits, so its names may mean other tables by now.
CREATE FUNCTION outbox._after_detach() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    gone oid[] := ARRAY(SELECT leaf FROM outbox._gone_leaves);
BEGIN
    IF cardinality(gone) = 0 THEN
        PERFORM outbox._require_still_outside('ARRAY(SELECT leaf FROM outbox._gone_leaves)');
    ELSE
        PERFORM outbox._keep_for_catch_up(outbox._uncleared_catch_ups(gone));
        PERFORM outbox._keep_for_restored_streams(o, leaf)
        FROM outbox._leaves JOIN outbox._outboxes o ON o.relation = outbox WHERE leaf = ANY (gone);
    END IF;
END $$;

-- The rows can no longer be searched. A restore is not refused.
CREATE FUNCTION outbox._check_dropped_leaves(tables oid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    waiting text := (outbox._uncleared_catch_ups(tables))[1].stream;
BEGIN
    IF outbox._is_restoring() AND EXISTS (SELECT FROM outbox._horizons WHERE leaf = outbox AND leaf = ANY (tables)) THEN
        RAISE WARNING 'dropping an outbox that a stream carries, with any undelivered events'
            USING HINT = 'Unless the extension is restored with it, register the table again.';
    ELSIF outbox._is_restoring() AND waiting IS NOT NULL THEN
        RAISE WARNING 'dropping a partition that a stream has yet to catch up on, with any undelivered events'
            USING HINT = 'Its rows are sent if it is restored and attached to its outbox again.';
    ELSIF waiting IS NOT NULL THEN
        PERFORM outbox._fail('55006', format('stream "%s" has yet to catch up on a table that this drops', waiting),
            'Let it run until outbox.wait_for_delivery() is true. Or try DROP TABLE again, which looks for rows.');
    END IF;
END $$;
