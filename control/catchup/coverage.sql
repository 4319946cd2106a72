-- Which tables each stream carries. The transaction that changes an outbox, a partition, a stream or a privilege
-- brings outbox._members and outbox._stream_outboxes up to date, and leaves a request for each stream's relay.

-- Decoding knows no row security, so a role that is subject to it may not stream the table.
CREATE VIEW outbox._readers AS
    SELECT r.oid AS role, c.oid AS outbox
    FROM pg_roles r, pg_class c
    WHERE has_table_privilege(r.oid, c.oid, 'SELECT') AND has_schema_privilege(r.oid, c.relnamespace, 'USAGE')
      AND (NOT c.relrowsecurity OR outbox._sees_every_row(r.oid, c.oid));

CREATE FUNCTION outbox._may_read(role regrole, outbox oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM outbox._readers r WHERE r.role = $1 AND r.outbox = $2);

CREATE VIEW outbox._current_members AS
    WITH RECURSIVE tree (member, outbox) AS (
        SELECT oid, oid FROM outbox._outboxes JOIN pg_class ON oid = relation
        UNION ALL
        SELECT inhrelid, outbox FROM tree JOIN pg_inherits ON inhparent = member)
    SELECT * FROM tree;

CREATE VIEW outbox._gone_members AS SELECT member, outbox FROM outbox._members EXCEPT TABLE outbox._current_members;

-- Where outbox._stream_outboxes is out of date, with the kind of request that follows.
CREATE VIEW outbox._coverage_changes AS
    SELECT * FROM (
        SELECT s.name AS stream, o.relation::oid AS outbox,
               CASE WHEN NOT (outbox._may_hold(o, s.event_types) AND s.name IN (SELECT stream FROM outbox._live_states))
                        THEN CASE WHEN c.stream IS NOT NULL THEN 'leave' END
                    WHEN outbox._may_read(s.owner, o.relation) THEN CASE WHEN c.is_readable IS NOT TRUE THEN 'cover' END
                    WHEN c.is_readable THEN 'suspend' END AS kind
        FROM outbox._outboxes o CROSS JOIN outbox._streams s
        LEFT JOIN outbox._stream_outboxes c ON (c.outbox, c.stream) = (o.relation, s.name)) changes
    WHERE kind IS NOT NULL;

-- The slot's events of a table that has left are still sent, but only while the stream's owner may read its outbox.
CREATE VIEW outbox._unreadable_departures AS
    SELECT d.* FROM outbox._departures d JOIN outbox._streams s ON s.name = d.stream
    JOIN outbox._outboxes o ON o.relation = d.outbox WHERE NOT outbox._may_read(s.owner, d.outbox);

-- Whoever adds a request for an outbox, or decides that a stream can recover from its rows, holds this until the
-- commit. As an update, it also fails a transaction whose snapshot has missed the last holder.
CREATE FUNCTION outbox._lock_outboxes(outboxes oid[]) RETURNS void
LANGUAGE plpgsql SET jit = off SET enable_seqscan = off AS $$
BEGIN
    UPDATE outbox._members SET changed_by = pg_current_xact_id()
    WHERE member = ANY (outboxes) AND changed_by IS DISTINCT FROM pg_current_xact_id();
    -- Their streams must not be dropped meanwhile.
    PERFORM FROM outbox._stream_states
    WHERE stream = ANY (ARRAY(SELECT stream FROM outbox._stream_outboxes WHERE outbox = ANY (outboxes))) FOR KEY SHARE;
END $$;

CREATE FUNCTION outbox._request(kind text, stream_name text, its_outbox oid, members oid[]) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO outbox._requests (stream, member, outbox, kind) SELECT stream_name, unnest(members), its_outbox, kind;
END;

-- With `kind` create or attach, the tables are locked against writers, so `now` splits their rows exactly: the earlier
-- ones are for a catch-up, and the others are in the WAL. The rows of an attached partition are new to its outbox,
-- whenever they were written, so they are sent under any `start`.
CREATE FUNCTION outbox._admit(kind text, stream_name text, its_outbox oid, members oid[], now text) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO outbox._requests
        (stream, member, outbox, kind, number, boundary, relfilenode, is_cdc, has_rows, skips_earlier_rows)
    SELECT stream_name, member, its_outbox, final_kind, (SELECT nextval('outbox._request_numbers')), now,
           pg_relation_filenode(member), (SELECT cdc FROM outbox._outboxes WHERE relation = its_outbox),
           CASE final_kind WHEN 'cover' THEN true WHEN 'take_over' THEN false ELSE pg_relation_size(member) > 0 END,
           -- Once a stream has taken over a slot, further tables join as under 'latest'.
           final_kind IN ('cover', 'create') AND (SELECT start <> 'initial' FROM outbox._streams WHERE name = stream_name)
    FROM unnest(members) member,
         coalesce((SELECT 'take_over' FROM outbox._takeovers WHERE stream = stream_name AND kind <> 'attach'), kind) final_kind;
END;

-- A stream lets go of a table, under outbox._lock_outboxes(). `needs_slot` is false if it has delivered all of it.
CREATE FUNCTION outbox._release(c outbox._coverage, needs_slot boolean) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO outbox._requests (stream, member, outbox, kind, needs_slot)
    VALUES ((c).stream, (c).member, (c).outbox, CASE (c).status WHEN 'covered' THEN 'leave' ELSE 'forget' END, needs_slot);
    DELETE FROM outbox._stream_outboxes WHERE (outbox, stream) = ((c).member, (c).stream);
END;

-- A stream's patterns have grown. In a table with several event types, its horizon has passed the rows of the new ones.
CREATE FUNCTION outbox._request_added_types(stream_name text, earlier text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    mixed oid[] := ARRAY(SELECT relation FROM outbox._outboxes o
                         WHERE (type_column IS NOT NULL OR strpos(event_type, '{op}') > 0)
                           AND outbox._may_hold(o, (SELECT event_types FROM outbox._streams WHERE name = stream_name)));
BEGIN
    PERFORM outbox._lock_outboxes(mixed);
    INSERT INTO outbox._requests (stream, member, outbox, kind, number, has_rows, earlier_types)
    SELECT *, 'add_types', (SELECT nextval('outbox._request_numbers')), true, array_to_string(earlier, ',')
    FROM (SELECT stream, member, outbox FROM outbox._coverage
          UNION ALL SELECT stream, member, outbox FROM outbox._departures) known
    WHERE stream = stream_name AND outbox = ANY (mixed);
END $$;

-- For a new outbox with its partitions, or new partitions of one. It waits only for changes to the same outbox.
CREATE FUNCTION outbox._add_members(its_outbox oid, members oid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    now text := outbox._boundary_now();
BEGIN
    PERFORM outbox._lock_outboxes(ARRAY[its_outbox]);
    INSERT INTO outbox._members SELECT unnest(members), its_outbox
    ON CONFLICT (member) DO UPDATE SET outbox = excluded.outbox;
    PERFORM outbox._admit('attach', stream, its_outbox, members, now) FROM outbox._stream_outboxes WHERE outbox = its_outbox;
    PERFORM outbox._request('suspend', stream, its_outbox, members)
    FROM outbox._stream_outboxes WHERE outbox = its_outbox AND NOT is_readable;
    PERFORM outbox._announce_change();
END $$;

CREATE FUNCTION outbox._lose_access(stream_name text, lost regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT append_only FROM outbox._outboxes WHERE relation = lost) THEN
        PERFORM outbox._warn(format('stream "%s" no longer carries outbox %s, which its owner may not read', stream_name, lost),
            'Retention keeps its rows, and the stream catches up when its owner may read them again.');
        RETURN;
    END IF;
    -- Some of its events may be in the WAL alone, which the slot must not pass unasked.
    PERFORM outbox._warn(format('stream "%s" stops, because its owner may no longer read outbox %s', stream_name, lost),
        'Give the access back, or do without the outbox, and call outbox.resume_stream().');
    UPDATE outbox._stream_states
    SET stop_reason = format('its owner may no longer read outbox %s. Give the access back, or do without its events, '
                             'and run SELECT outbox.resume_stream(%L)', lost, stream_name)
    WHERE stream = stream_name AND stop_reason IS NULL;
END $$;

-- The last step of the next two functions. `created` are the outboxes that were registered at the boundary `now`.
CREATE FUNCTION outbox._change_coverage(changes outbox._coverage_changes[], created oid[], now text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    change outbox._coverage_changes;
    members oid[];
    joined oid[];
BEGIN
    FOREACH change IN ARRAY changes LOOP
        PERFORM outbox._lock_outboxes(ARRAY[change.outbox]);
        members := ARRAY(SELECT member FROM outbox._members WHERE outbox = change.outbox);
        IF change.kind = 'leave' THEN
            PERFORM outbox._release(c, needs_slot => true) FROM outbox._coverage c
            WHERE (stream, outbox) = (change.stream, change.outbox);
            CONTINUE;
        ELSIF change.kind = 'cover' THEN
            PERFORM outbox._admit(CASE WHEN change.outbox = ANY (created) THEN 'create' ELSE 'cover' END,
                                  change.stream, change.outbox, members, now);
            joined := joined || change.outbox;
        ELSE
            PERFORM outbox._request('suspend', change.stream, change.outbox, members),
                    outbox._lose_access(change.stream, change.outbox);
        END IF;
        INSERT INTO outbox._stream_outboxes VALUES (change.outbox, change.stream, change.kind = 'cover')
        ON CONFLICT (outbox, stream) DO UPDATE SET is_readable = excluded.is_readable;
    END LOOP;
    PERFORM outbox._request('forget', stream, outbox, ARRAY[member]) FROM outbox._unreadable_departures;

    DELETE FROM outbox._stream_tables t
    WHERE NOT EXISTS (SELECT FROM outbox._outboxes o WHERE o.relation = t.outbox)
      AND NOT EXISTS (SELECT FROM outbox._departures d WHERE d.stream = t.stream AND d.outbox = t.outbox)
      -- A restore loads streams before it registers their tables.
      AND NOT EXISTS (SELECT FROM pg_seclabel
                      WHERE (objoid, classoid, provider) = (t.outbox, 'pg_class'::regclass, 'pg_outbox'));
    PERFORM outbox._announce_change();
    -- A restore may have left an outbox without its trigger. This is DDL, so it comes when all else is in order.
    PERFORM outbox._keep_deleted_rows(o) FROM outbox._outboxes o WHERE relation = ANY (joined);
END $$;

-- After any change of configuration, under outbox._lock_configuration(). It reads every outbox and partition.
CREATE FUNCTION outbox._outboxes_changed() RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    gone oid[] := ARRAY(SELECT member FROM outbox._gone_members);
    created oid[] := ARRAY(SELECT relation FROM outbox._outboxes EXCEPT SELECT member FROM outbox._members WHERE member = outbox);
    now text := outbox._boundary_now();
BEGIN
    PERFORM outbox._lock_outboxes(ARRAY(SELECT outbox FROM outbox._members WHERE member = ANY (gone)));
    PERFORM outbox._release(c, needs_slot => true) FROM outbox._coverage c WHERE member = ANY (gone);
    DELETE FROM outbox._members WHERE member = ANY (gone);
    PERFORM outbox._add_members(outbox, array_agg(member))
    FROM (TABLE outbox._current_members EXCEPT SELECT member, outbox FROM outbox._members) added GROUP BY outbox;
    PERFORM outbox._change_coverage(ARRAY(SELECT c FROM outbox._coverage_changes c ORDER BY outbox), created, now);
END $$;

-- The same after one outbox was stored. A new one, none of whose tables was part of an outbox until now, changes nothing
-- for the others, so a migration that adds thousands does not read them all each time.
CREATE FUNCTION outbox._outbox_stored(stored oid) RETURNS void
LANGUAGE plpgsql SET jit = off SET enable_seqscan = off AS $$
DECLARE
    members oid[] := ARRAY(SELECT outbox._self_and_descendants(stored));
    now text;
BEGIN
    IF EXISTS (SELECT FROM outbox._members WHERE member = ANY (members)) THEN
        PERFORM outbox._outboxes_changed();
        RETURN;
    END IF;
    now := outbox._boundary_now();
    PERFORM outbox._add_members(stored, members);
    PERFORM outbox._change_coverage(ARRAY(SELECT c FROM outbox._coverage_changes c WHERE outbox = stored), ARRAY[stored], now);
END $$;

-- After a command on `tables`, or with NULL on any. It takes a lock only if something has changed. The plans are held
-- to the indexes, since they outlive the time when the tables were small.
CREATE FUNCTION outbox._review_coverage(tables oid[] DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET jit = off SET enable_seqscan = off AS $$
DECLARE
    outboxes oid[] := ARRAY(SELECT member FROM outbox._members WHERE member = ANY (tables) AND member = outbox);
BEGIN
    PERFORM outbox._add_members(root, array_agg(DISTINCT part::oid))
    FROM unnest(tables) changed, outbox._ancestors(changed) root, outbox._self_and_descendants(changed) part
    WHERE (SELECT outbox FROM outbox._members WHERE member = root) = root
      AND (SELECT outbox FROM outbox._members WHERE member = part) IS NULL
    GROUP BY root;
    IF tables IS NULL THEN
        IF NOT EXISTS ((TABLE outbox._current_members EXCEPT SELECT member, outbox FROM outbox._members)
                       UNION ALL TABLE outbox._gone_members)
           AND NOT EXISTS (TABLE outbox._coverage_changes) AND NOT EXISTS (TABLE outbox._unreadable_departures) THEN
            RETURN;
        END IF;
    ELSIF outboxes = '{}' OR NOT EXISTS (SELECT FROM outbox._coverage_changes WHERE outbox = ANY (outboxes))
                         AND NOT EXISTS (SELECT FROM outbox._unreadable_departures WHERE outbox = ANY (outboxes)) THEN
        RETURN;
    END IF;
    PERFORM outbox._lock_configuration();
    PERFORM outbox._outboxes_changed();
END $$;
