-- Which tables each stream carries. outbox._horizons follows every change of outboxes, streams,
-- partitions and privileges in the transaction that makes it.

-- Decoding knows no row security, so a role that is subject to it may not stream the table.
CREATE VIEW outbox._readers AS
    SELECT r.oid AS role, c.oid AS outbox
    FROM pg_roles r, pg_class c
    WHERE has_table_privilege(r.oid, c.oid, 'SELECT') AND has_schema_privilege(r.oid, c.relnamespace, 'USAGE')
      AND (NOT c.relrowsecurity OR outbox._sees_every_row(r.oid, c.oid));

CREATE FUNCTION outbox._may_read(role regrole, outbox oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM outbox._readers r WHERE r.role = $1 AND r.outbox = $2);

CREATE VIEW outbox._current_leaves AS
    WITH RECURSIVE tree (leaf, outbox) AS (
        SELECT oid, oid FROM outbox._outboxes JOIN pg_class ON oid = relation
        UNION ALL
        SELECT inhrelid, outbox FROM tree JOIN pg_inherits ON inhparent = leaf)
    SELECT * FROM tree;

CREATE VIEW outbox._gone_leaves AS TABLE outbox._leaves EXCEPT TABLE outbox._current_leaves;

CREATE VIEW outbox._coverage_changes AS
    WITH wanted AS MATERIALIZED (
        SELECT s.name AS stream, l.leaf, l.outbox, outbox._may_read(s.owner, l.outbox) AS is_readable
        FROM outbox._streams s
        JOIN outbox._live_states t ON t.stream = s.name
        JOIN outbox._outboxes o ON outbox._may_hold(o, s.event_types)
        JOIN outbox._current_leaves l ON l.outbox = o.relation)
    SELECT * FROM (
        SELECT stream, leaf, coalesce(w.outbox, h.outbox) AS outbox,
               CASE WHEN w.is_readable THEN
                        CASE WHEN h.status IS DISTINCT FROM 'covered' OR h.outbox <> w.outbox THEN 'covered' END
                    WHEN NOT w.is_readable THEN
                        CASE WHEN h.status = 'unreadable' THEN NULL
                             -- Also a partition that comes meanwhile, whose rows must be kept for the stream.
                             WHEN h.status = 'covered' OR EXISTS (
                                 SELECT FROM outbox._horizons root
                                 WHERE (root.stream, root.leaf) = (w.stream, w.outbox) AND root.status <> 'left')
                                 THEN 'unreadable'
                             WHEN h.status = 'left' THEN 'forgotten' END
                    WHEN h.status = 'unreadable' THEN 'forgotten'
                    WHEN EXISTS (SELECT FROM outbox._outboxes o, outbox._streams s
                                 WHERE o.relation = h.outbox AND s.name = h.stream
                                   AND NOT outbox._may_read(s.owner, h.outbox))
                        THEN 'forgotten'
                    WHEN h.status = 'covered' THEN 'left'
               END AS status
        FROM wanted w FULL JOIN outbox._horizons h USING (stream, leaf)) changes
    WHERE status IS NOT NULL;

-- A new leaf is locked against writers, so its rows split exactly: those before now are for the catch-up,
-- the others are in the WAL. A table that was covered before keeps its horizon.
CREATE FUNCTION outbox._admit(stream_name text, new_leaf oid, its_outbox oid, leaf_is_new boolean, now text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- Rows that come with an attached partition are new to its outbox, whenever they were written.
    is_attached boolean := leaf_is_new AND EXISTS (SELECT FROM outbox._leaves WHERE leaf = its_outbox);
    is_taking_over boolean := EXISTS (SELECT FROM outbox._takeovers WHERE stream = stream_name);
    -- Once a stream has taken over a slot, further tables join as under 'latest'.
    started text := (SELECT now FROM outbox._streams
                     WHERE name = stream_name AND start <> 'initial' AND NOT is_attached AND NOT is_taking_over);
    -- The WAL may still have older changes to the same keys.
    is_cdc boolean := EXISTS (SELECT FROM outbox._outboxes WHERE relation = its_outbox AND cdc);
    -- What was sent of this leaf before went under another table's name, or has since been disowned.
    starts_over boolean := is_cdc AND leaf_is_new AND started IS NULL;
BEGIN
    -- A backlog may have changes to a CDC table from when the stream's owner could not read it.
    INSERT INTO outbox._horizons AS h
        (stream, leaf, outbox, status, horizon, started_at, pending, joined_at, file, needs_joined_at, awaits_wal,
         caught_up_to)
    VALUES (stream_name, new_leaf, its_outbox, 'covered',
            CASE WHEN is_attached AND is_taking_over THEN '0' ELSE outbox._oldest_running(started) END, started,
            CASE WHEN leaf_is_new THEN pg_relation_size(new_leaf) > 0 ELSE true END,
            CASE WHEN leaf_is_new THEN now END, pg_relation_filenode(new_leaf), NOT leaf_is_new,
            is_cdc AND is_attached, CASE WHEN is_cdc AND NOT is_taking_over THEN now END)
    ON CONFLICT (stream, leaf) DO UPDATE
    SET admission = DEFAULT, outbox = excluded.outbox, status = 'covered', pending = excluded.pending,
        joined_at = excluded.joined_at, slot_created_at = NULL, file = excluded.file,
        needs_joined_at = excluded.needs_joined_at, cursor = NULL, must_repeat = false, awaits_wal = is_cdc,
        needs_slot = true,
        caught_up_to = CASE WHEN is_cdc THEN h.caught_up_to END,
        started_at = CASE WHEN NOT starts_over THEN h.started_at END,
        -- With no horizon this would pass for a first snapshot, which leaves out earlier deletes.
        horizon = CASE WHEN starts_over OR is_cdc AND h.horizon IS NULL THEN '0' ELSE h.horizon END;
END $$;

CREATE FUNCTION outbox._lose_access(stream_name text, lost regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT append_only FROM outbox._outboxes WHERE relation = lost) THEN
        RAISE WARNING 'stream "%" no longer carries outbox %, which its owner may not read', stream_name, lost
            USING HINT = 'Retention keeps its rows, and the stream catches up when its owner may read them again.';
        RETURN;
    END IF;
    -- Some of its events may be in the WAL alone, which the slot must not pass unasked.
    RAISE WARNING 'stream "%" stops, because its owner may no longer read outbox %', stream_name, lost
        USING HINT = 'Give the access back, or do without the outbox, and call outbox.resume_stream().';
    UPDATE outbox._stream_states
    SET stop_reason = format('its owner may no longer read outbox %s. Give the access back, or do without its events, '
                             'and run SELECT outbox.resume_stream(%L)', lost, stream_name)
    WHERE stream = stream_name AND stop_reason IS NULL;
END $$;

-- After any change of configuration, under outbox._lock_configuration().
CREATE FUNCTION outbox._outboxes_changed() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    new_leaves oid[] := ARRAY(SELECT leaf FROM (TABLE outbox._current_leaves EXCEPT TABLE outbox._leaves) added);
    now text := outbox._boundary_now();
    change record;
    joined oid[];
BEGIN
    FOR change IN SELECT * FROM outbox._coverage_changes LOOP
        IF change.status = 'covered' THEN
            PERFORM outbox._admit(change.stream, change.leaf, change.outbox, change.leaf = ANY (new_leaves), now);
            joined := joined || change.leaf;
        ELSIF change.status = 'forgotten' THEN
            DELETE FROM outbox._horizons WHERE (stream, leaf) = (change.stream, change.leaf);
        ELSE
            INSERT INTO outbox._horizons (stream, leaf, outbox, status, pending, needs_joined_at)
            VALUES (change.stream, change.leaf, change.outbox, change.status, true, true)
            ON CONFLICT (stream, leaf) DO UPDATE SET status = excluded.status;
        END IF;
        PERFORM outbox._follow_gains(change.stream, change.leaf, change.outbox, change.status,
                                     change.leaf = ANY (new_leaves));
        IF change.status = 'unreadable' AND change.leaf = change.outbox THEN
            PERFORM outbox._lose_access(change.stream, change.outbox);
        END IF;
    END LOOP;

    DELETE FROM outbox._leaves WHERE leaf = ANY (ARRAY(SELECT leaf FROM outbox._gone_leaves));
    INSERT INTO outbox._leaves SELECT * FROM outbox._current_leaves WHERE leaf = ANY (new_leaves);
    DELETE FROM outbox._stream_tables t
    WHERE NOT EXISTS (SELECT FROM outbox._outboxes o WHERE o.relation = t.outbox)
      AND NOT EXISTS (SELECT FROM outbox._horizons h WHERE h.stream = t.stream AND h.outbox = t.outbox)
      -- A restore loads streams before it registers their tables.
      AND NOT EXISTS (SELECT FROM pg_seclabel
                      WHERE (objoid, classoid, provider) = (t.outbox, 'pg_class'::regclass, 'pg_outbox'));
    PERFORM outbox._announce_change();
    -- A restore may have left an outbox without its trigger. This is DDL, so it comes when all else is in order.
    PERFORM outbox._keep_deleted_rows(o) FROM outbox._outboxes o JOIN unnest(joined) leaf ON leaf = o.relation;
END $$;

-- Takes the lock only if something has changed. `tables` are those of a command, and NULL is all.
CREATE FUNCTION outbox._review_coverage(tables oid[] DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF tables IS NOT NULL AND NOT EXISTS (
        SELECT FROM outbox._outboxes
        WHERE relation = ANY (ARRAY(SELECT outbox._ancestors_and_descendants(changed) FROM unnest(tables) changed)))
    THEN
        RETURN;
    END IF;
    IF EXISTS ((TABLE outbox._current_leaves EXCEPT TABLE outbox._leaves) UNION ALL TABLE outbox._gone_leaves)
       OR EXISTS (TABLE outbox._coverage_changes) THEN
        PERFORM outbox._lock_configuration();
        PERFORM outbox._outboxes_changed();
    END IF;
END $$;
