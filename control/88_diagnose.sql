-- What outbox.diagnose() finds wrong with tables, streams and jobs. It reads no user's table and takes no lock on one.

-- Prefers the sink that most streams use.
CREATE FUNCTION outbox._stream_suggestion(entry outbox._outboxes) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    pattern text := CASE WHEN entry.type_column IS NULL THEN replace(entry.event_type, '{op}', '*') ELSE '*' END;
    stream_name text := coalesce(nullif(btrim(left(replace(pattern, '*', ''), 50), '.-'), ''), 'events');
    sink_name text := (
        SELECT k.name FROM outbox._sinks k
        WHERE pg_has_role(outbox._caller()::oid, 'pg_monitor', 'USAGE')
           OR (k.name, outbox._caller()::oid) IN (TABLE outbox._sink_users)
        ORDER BY (SELECT count(*) FROM outbox._streams s WHERE s.sink = k.name) DESC, k.name LIMIT 1);
BEGIN
    IF stream_name IN (SELECT name FROM outbox._streams) THEN
        stream_name := stream_name || '_' || entry.relation::oid;
    END IF;
    RETURN concat(
        CASE WHEN sink_name IS NULL THEN
            E'-- Put in your broker, or choose another kind of sink:\n'
            'SELECT outbox.create_sink(''bus'', ''kafka'', ''{"bootstrap.servers": "HOST:PORT"}'');\n' END,
        CASE WHEN pattern = '*' THEN
            E'-- This sends every outbox that you may read. Narrow it to this one''s types:\n' END,
        format('SELECT outbox.create_stream(%L, %L, %L);', stream_name, coalesce(sink_name, 'bus'), ARRAY[pattern]));
END $$;

CREATE FUNCTION outbox._table_problems() RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    -- Nothing tells which outboxes a client of the plugin asks for.
    RETURN QUERY
        SELECT 'warning', 'no_stream', o.relation::text,
               format('no stream carries outbox %s, so its events go nowhere', o.relation),
               outbox._stream_suggestion(o), c.relowner
        FROM outbox._outboxes o JOIN pg_class c ON c.oid = o.relation
        WHERE NOT EXISTS (TABLE outbox._client_slots)
          AND NOT EXISTS (SELECT FROM outbox._horizons h WHERE h.outbox = o.relation AND h.status <> 'left')
          AND NOT EXISTS (SELECT FROM outbox._streams s
                          WHERE outbox._may_hold(o, s.event_types) AND outbox._may_read(s.owner, o.relation));

    -- Whoever lists the columns, or gives a query, has chosen to leave out the others.
    RETURN QUERY
        SELECT 'warning', 'unpublished_columns', part.relation::text,
               format('%s leaves out columns that were added to %s later: %s',
                      outbox._capture_name(k), part.relation, missing.names),
               CASE WHEN part.relation = k.relation THEN
                        format(E'SELECT outbox.alter_%s(%L, %L, reset => ''{columns}'');\n'
                               '-- To keep them private, list the others instead, with columns => ...',
                               CASE WHEN k.aggregate THEN 'aggregate' ELSE 'capture' END, k.relation, k.event_type)
                    ELSE format(E'SELECT outbox.alter_aggregate(%L, %L, children => %L);\n'
                                '-- To keep them private, build the document with query => ...',
                                k.relation, k.event_type,
                                (SELECT a.children FROM outbox.aggregates a
                                 WHERE (a.relation, a.event_type) = (k.relation, k.event_type))) END
               || CASE WHEN CASE WHEN part.relation = k.relation THEN k.payload_names <> k.columns
                                 ELSE EXISTS (SELECT FROM outbox._children(k) s JOIN pg_class t ON t.oid = s.child
                                              WHERE s.payload_names <> s.columns OR s.member <> t.relname) END
                       THEN E'\n-- Consumers will also see the new names of columns and tables that were renamed.'
                       ELSE '' END,
               c.relowner
        FROM outbox._captures k JOIN pg_class c ON c.oid = k.relation,
             LATERAL (SELECT k.relation, k.columns WHERE k.arguments ->> 'columns' IS NULL
                      UNION ALL SELECT child, columns FROM outbox._children(k)) part,
             LATERAL (SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute
                      WHERE attrelid = part.relation AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v'
                        AND attname <> ALL (part.columns)) missing (names)
        WHERE k.query IS NULL AND missing.names IS NOT NULL;

    RETURN QUERY
        SELECT 'error', 'no_key', o.relation::text, key.message || ', so its changes are bad events',
               coalesce((SELECT string_agg(format('ALTER TABLE %s REPLICA IDENTITY FULL;', member), E'\n')
                         FROM outbox._family(o.relation) member
                         WHERE coalesce(o.key_columns, outbox._natural_key(o.relation)) IS NOT NULL
                           AND NOT outbox._logs_key(o, member)),
                        format(E'-- Add a primary key, or do without keys:\nALTER TABLE %1$s REPLICA IDENTITY FULL;\n'
                               'SELECT outbox.alter_cdc(%1$L, key_columns => ''{}'');', o.relation)),
               c.relowner
        FROM outbox._outboxes o JOIN pg_class c ON c.oid = o.relation, outbox._key_problem(o) key
        WHERE o.cdc AND key.message IS NOT NULL;

    -- Enabling a partitioned table's trigger enables its partitions' too.
    RETURN QUERY
        SELECT 'error', 'disabled_trigger', c.oid::regclass::text,
               format('a capture trigger of table %s is disabled, so its changes give no events', c.oid::regclass),
               format(E'ALTER TABLE %s %s;\n-- outbox.backfill(..., restart => true) sends the rows that were missed.',
                      c.oid::regclass, string_agg(format('ENABLE TRIGGER %I', t.tgname), ', ' ORDER BY t.tgname)),
               c.relowner
        FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid
        WHERE starts_with(t.tgname, outbox._trigger_prefix()) AND t.tgenabled NOT IN ('O', 'A')
          AND t.tgname <> outbox._keeping_trigger()
          AND NOT EXISTS (SELECT FROM pg_trigger parent
                          WHERE parent.oid = t.tgparentid AND parent.tgenabled NOT IN ('O', 'A'))
        GROUP BY c.oid, c.relowner
        HAVING bool_or(t.tgqual IS NULL AND NOT t.tgname LIKE '%:truncate');

    -- A partition gets the trigger from its outbox, and is named only if the outbox's own is in order.
    RETURN QUERY
        SELECT 'error', 'disabled_trigger', c.oid::regclass::text,
               format('trigger %I of outbox %s is %s, so rows that are deleted before they are delivered may be lost',
                      outbox._keeping_trigger(), c.oid::regclass,
                      CASE WHEN t.oid IS NULL THEN 'missing' ELSE 'disabled' END),
               concat(CASE WHEN t.oid IS NULL THEN
                          format(E'CREATE TRIGGER %I AFTER DELETE ON %s FOR EACH ROW '
                                 'EXECUTE FUNCTION outbox.keep_deleted_row();\n',
                                 outbox._keeping_trigger(), c.oid::regclass) END,
                      format('ALTER TABLE %s ENABLE ALWAYS TRIGGER %I;', c.oid::regclass, outbox._keeping_trigger())),
               c.relowner
        FROM outbox._leaves l JOIN outbox._outboxes o ON o.relation = l.outbox JOIN pg_class c ON c.oid = l.leaf
        LEFT JOIN pg_trigger t ON t.tgrelid = l.leaf AND t.tgname = outbox._keeping_trigger()
        LEFT JOIN pg_trigger root ON root.tgrelid = l.outbox AND root.tgname = outbox._keeping_trigger()
        WHERE o.cdc IS NOT TRUE AND coalesce(t.tgenabled NOT IN ('O', 'A'), true)
          AND (l.leaf = l.outbox OR root.tgenabled IN ('O', 'A'))
          AND l.leaf IN (SELECT leaf FROM outbox._horizons JOIN outbox._live_states USING (stream)
                         WHERE status <> 'left');
END $$;

CREATE FUNCTION outbox._retention_problems() RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
        SELECT 'warning', 'retention_failing', leaf::regclass::text,
               format('retention cannot delete from %s, so the table grows', leaf::regclass),
               '-- Remove the cause, which the server''s log gives after "pg_outbox retention of".', c.relowner
        FROM outbox._retention_failures JOIN outbox._purgeable USING (leaf) JOIN pg_class c ON c.oid = leaf;

    RETURN QUERY
        SELECT 'warning', 'retention_waiting', o.relation::text,
               format('retention of %s waits for streams that a restore has not loaded', o.relation),
               '-- Restore them. To do without, call outbox.alter_event_type() or outbox.alter_table() on any outbox.',
               c.relowner
        FROM outbox._outboxes o JOIN pg_class c ON c.oid = o.relation
        WHERE o.retention IS NOT NULL AND NOT outbox._has_all_streams();
END $$;

CREATE FUNCTION outbox._restart_fix(s outbox._stream_overview) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN NOT EXISTS (SELECT FROM pg_roles WHERE oid = (s).owner) THEN
        format('SELECT outbox.alter_stream(%L, owner => pg_catalog.quote_ident(current_user)::pg_catalog.regrole); '
               '-- or another role', (s).name)
    WHEN ((s).sink, (s).owner::oid) NOT IN (TABLE outbox._sink_users) THEN
        format('SELECT outbox.grant_sink(%L, %L);', (s).sink, (s).owner)
    ELSE format('SELECT outbox.resume_stream(%L);', (s).name) END;

CREATE FUNCTION outbox._stream_problems(max_lag interval) RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    -- Access comes first: a stream that is resumed without it does without the outbox.
    RETURN QUERY
        SELECT 'error', 'outbox_unreadable', s.name::text COLLATE "default",
               format('stream "%s" leaves out outbox %s, which role %s may no longer read',
                      s.name, c.oid::regclass, s.owner),
               concat_ws(E'\n',
                   CASE WHEN NOT has_schema_privilege(r.oid, c.relnamespace, 'USAGE')
                        THEN format('GRANT USAGE ON SCHEMA %s TO %s;', c.relnamespace::regnamespace, s.owner) END,
                   format('GRANT SELECT ON %s TO %s;', c.oid::regclass, s.owner),
                   CASE WHEN c.relrowsecurity THEN '-- Row security must not apply to the role.' END),
               r.oid
        FROM outbox._horizons h JOIN outbox._streams s ON s.name = h.stream JOIN pg_roles r ON r.oid = s.owner
        JOIN pg_class c ON c.oid = h.outbox
        WHERE h.status = 'unreadable' AND h.leaf = h.outbox;

    RETURN QUERY
        SELECT p.severity, p.problem, s.name::text COLLATE "default",
               format('stream "%s" %s', s.name, p.message), p.fix, s.owner::oid
        FROM outbox._stream_overview s JOIN outbox.status t ON t.stream = s.name,
        LATERAL (VALUES
            (s.stop_reason IS NOT NULL, 'error', 'stream_stopped', 'is stopped: ' || s.stop_reason,
             outbox._restart_fix(s)),
            (t.state = 'paused', 'warning', 'stream_paused',
             concat('is paused', ', and its slot keeps ' || pg_size_pretty(t.retained_wal_bytes) || ' of WAL'),
             format('SELECT outbox.resume_stream(%L);', s.name)),
            (t.state = 'blocked', 'error', 'stream_blocked',
             format('is blocked by event %s: %s', t.blocked_event_id, t.last_error),
             format(E'-- Remove the cause, or make the event a dead letter:\nSELECT outbox.skip_event(%L, %L);',
                    s.name, t.blocked_event_id)),
            (t.state = 'retrying', 'error', 'stream_retrying',
             concat('cannot deliver', ' event ' || t.blocked_event_id, ': ', t.last_error),
             CASE WHEN t.blocked_event_id IS NULL THEN
                      format(E'-- Repair the destination, or correct the sink with outbox.alter_sink(). To check:\n'
                             'SELECT * FROM outbox.test_sink(%L);', s.sink)
                  ELSE format(E'-- Remove the cause, or make the event a dead letter:\n'
                              'SELECT outbox.skip_event(%L, %L);', s.name, t.blocked_event_id) END),
            -- A relay that ends with an error is started again. Shortages have rows of their own.
            (t.state = 'starting' AND t.relay_pid IS NULL
             AND t.last_error !~ '^no background worker|replication slots are in use|max_replication_slots',
             'error', 'stream_failing', 'cannot start: ' || t.last_error,
             format(E'-- Remove the cause. The stream then starts by itself:\n'
                    'SELECT outbox.wait_for_delivery(%L);', s.name)),
            (t.state IN ('starting', 'catching_up', 'streaming') AND t.lag > max_lag,
             CASE t.state WHEN 'catching_up' THEN 'warning' ELSE 'error' END, 'stream_lagging',
             concat('is ', date_trunc('second', t.lag), ' behind', ': ' || t.last_error),
             concat(CASE WHEN t.last_error IS NOT NULL THEN E'-- End what it waits for. Then:\n'
                         ELSE E'-- If the lag keeps growing, tune the sink or divide the stream.\n'
                    END,
                    format('SELECT outbox.wait_for_delivery(%L, ''10min'');', s.name)))
        ) p (applies, severity, problem, message, fix)
        WHERE p.applies;

    RETURN QUERY
        SELECT 'warning', 'dead_letters', s.name::text COLLATE "default",
               format('stream "%s" has %s dead letter%s', s.name, count(*), CASE WHEN count(*) > 1 THEN 's' END),
               format(E'-- outbox.dead_letters says why. Remove the cause, or call outbox.discard_dead_letters().\n'
                      'SELECT outbox.redrive(%L);', s.name),
               s.owner::oid
        FROM outbox._dead_letters d JOIN outbox._streams s ON s.name = d.stream GROUP BY s.name;
END $$;

CREATE FUNCTION outbox._wal_problems() RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
        SELECT 'error', 'wal_over_limit', s.name::text COLLATE "default",
               format('stream "%s" holds back %s of WAL, more than outbox.max_retained_wal, and keeps it: %s',
                      s.name, pg_size_pretty(t.lag_bytes),
                      CASE WHEN pg_is_in_recovery() THEN 'nothing moves its slot on this standby'
                           ELSE 'it cannot recover from its rows by itself, since ' || need.reason END),
               CASE WHEN pg_is_in_recovery() AND to_jsonb(slot) @> '{"synced": true}' THEN
                        E'ALTER SYSTEM SET sync_replication_slots = on;\nSELECT pg_catalog.pg_reload_conf();'
                    WHEN pg_is_in_recovery() THEN
                        format('SELECT pg_catalog.pg_drop_replication_slot(%L);', s.slot_name)
                    ELSE format(E'-- Get the stream going before the disk is full. Then:\n'
                                'SELECT outbox.wait_for_delivery(%L, ''10min'');', s.name) END,
               s.owner::oid
        FROM outbox._stream_overview s JOIN outbox.status t ON t.stream = s.name
        JOIN outbox._stream_states progress ON progress.slot_name = s.slot_name
        JOIN pg_replication_slots slot ON slot.slot_name = s.slot_name,
             LATERAL (SELECT coalesce(outbox._reason_to_keep_slot(progress),
                                      CASE WHEN gap IS NOT NULL THEN 'it has a gap' END)) need (reason)
        WHERE t.lag_bytes > outbox._max_retained_wal() AND slot.wal_status <> 'lost'
          -- A copy that only follows a stream which is held up is the primary's to report.
          AND CASE WHEN pg_is_in_recovery()
                   THEN NOT slot_is_ready OR settled_to - slot.confirmed_flush_lsn > outbox._max_retained_wal() / 2
                   ELSE need.reason IS NOT NULL END;
END $$;

-- Transactions that have written, in any database. A slot waits for them, and keeps their WAL.
CREATE VIEW outbox._open_writers AS
    SELECT backend_xid AS transaction, xact_start AS began_at,
           format('the transaction of process %s in database %I', pid, datname) AS title,
           format(E'-- Let it end, or roll it back:\nSELECT pg_catalog.pg_terminate_backend(%s);', pid) AS fix
    FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND datname IS NOT NULL AND pid <> pg_backend_pid()
    UNION ALL
    SELECT transaction, prepared, format('prepared transaction %L in database %I', gid, database),
           format(E'-- In its database, commit it, or:\nROLLBACK PREPARED %L;', gid)
    FROM pg_prepared_xacts;

CREATE FUNCTION outbox._transaction_problems(max_lag interval) RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM outbox.status WHERE state = 'starting' AND relay_pid IS NOT NULL) THEN
        RETURN QUERY
            SELECT 'error', 'slot_waiting', s.name::text COLLATE "default",
                   format('stream "%s" cannot create its slot until %s ends, which has been open for %s',
                          s.name, w.title, date_trunc('second', clock_timestamp() - w.began_at)),
                   w.fix, s.owner::oid
            FROM outbox._streams s JOIN outbox.status t ON t.stream = s.name
            JOIN pg_locks l ON l.pid = t.relay_pid AND NOT l.granted
            JOIN outbox._open_writers w ON w.transaction = l.transactionid
            WHERE t.state = 'starting' AND w.began_at < clock_timestamp() - least(max_lag, interval '1s');
    END IF;
    RETURN QUERY
        SELECT 'warning', 'long_transaction', w.transaction::text,
               format('%s has been open for %s. Until it ends, slots keep all WAL since, and retention all rows',
                      w.title, date_trunc('second', clock_timestamp() - w.began_at)),
               w.fix, NULL::oid
        FROM outbox._open_writers w
        WHERE clock_timestamp() - w.began_at > 10 * max_lag
          AND EXISTS (SELECT FROM outbox._live_states WHERE slot_is_ready);
END $$;

-- The views hide from the caller what an error may quote, so it is the caller who reads them.
CREATE FUNCTION outbox._job_error(view_name text, condition text) RETURNS text
LANGUAGE sql
RETURN outbox._query_as(outbox._caller(),
                        format('SELECT max(last_error) FROM outbox.%I WHERE %s', view_name, condition));

CREATE FUNCTION outbox._job_problems(max_lag interval) RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    -- What stops all jobs has a row of its own.
    IF outbox._job_obstacle() IS NOT NULL THEN
        RETURN;
    END IF;
    RETURN QUERY
        SELECT 'error', CASE p.state WHEN 'stopped' THEN 'publisher_stopped' ELSE 'publisher_failing' END,
               p.name::text COLLATE "default",
               format('publisher "%s" is %s: %s', p.name, CASE p.state WHEN 'stopped' THEN 'stopped' ELSE 'failing' END,
                      outbox._job_error('publishers', format('name = %L', p.name))),
               CASE WHEN p.owner::oid NOT IN (SELECT oid FROM pg_roles) THEN
                        format('SELECT outbox.alter_publisher(%L, owner => '
                               'pg_catalog.quote_ident(current_user)::pg_catalog.regrole); -- or another role', p.name)
                    ELSE concat(CASE p.state WHEN 'retrying' THEN E'-- Remove the cause, or alter the publisher.\n' END,
                                format('SELECT outbox.resume_publisher(%L);', p.name)) END,
               p.owner::oid
        FROM outbox.publishers p WHERE p.state IN ('stopped', 'retrying');

    RETURN QUERY
        SELECT 'warning', 'publisher_waiting', p.name::text COLLATE "default",
               format('publisher "%s" cannot end its window until %s ends, which has been open for %s',
                      p.name, p.waiting_for, date_trunc('second', clock_timestamp() - holder.since)),
               holder.fix, p.owner::oid
        FROM outbox.publishers p JOIN outbox._live_jobs j ON j.publisher = p.name,
             -- A session with track_activities off shows no time.
             LATERAL (SELECT coalesce(xact_start, CASE WHEN state = 'disabled' THEN (j.watermark).candidate END),
                             format(E'-- Let it end, or roll it back:\nSELECT pg_catalog.pg_terminate_backend(%s);',
                                    pid)
                      FROM pg_stat_activity
                      WHERE p.waiting_for = 'the transaction of process ' || pid AND pid <> pg_backend_pid()
                      UNION ALL
                      SELECT prepared, format(E'-- Commit it, or roll it back:\nROLLBACK PREPARED %L;', gid)
                      FROM pg_prepared_xacts WHERE p.waiting_for = 'prepared transaction ' || transaction
                     ) holder (since, fix)
        WHERE clock_timestamp() - holder.since > max_lag;

    RETURN QUERY
        SELECT 'error', CASE b.state WHEN 'stopped' THEN 'backfill_stopped' ELSE 'backfill_failing' END,
               b.relation::text,
               format('%s is %s: %s', outbox._backfill_title(b.relation, b.event_type),
                      CASE b.state WHEN 'stopped' THEN 'stopped' ELSE 'failing' END,
                      outbox._job_error('backfills', format('relation::oid = %s AND event_type = %L',
                                                            b.relation::oid, b.event_type))),
               concat(CASE b.state WHEN 'retrying' THEN E'-- Remove the cause, or call outbox.cancel_backfill().\n'
                          '-- If the key has changed, call outbox.backfill() with restart => true instead.\n' END,
                      format('SELECT outbox.resume_backfill(%L, %L);', b.relation, b.event_type)),
               c.relowner
        FROM outbox.backfills b JOIN pg_class c ON c.oid = b.relation WHERE b.state IN ('stopped', 'retrying');
END $$;

CREATE FUNCTION outbox._diagnose(max_lag interval)
RETURNS TABLE (severity text, problem text, object text, message text, fix text)
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    is_monitor boolean := pg_has_role(outbox._caller()::oid, 'pg_monitor', 'USAGE');
BEGIN
    -- To anyone else, no rows would look like health.
    IF NOT is_monitor AND NOT outbox._is_admin(outbox._caller()) THEN
        PERFORM outbox._fail('42501', format('role %s may not diagnose pg_outbox', outbox._caller()),
                             format('A superuser can allow it: GRANT pg_monitor TO %s;', outbox._caller()));
    END IF;
    PERFORM outbox._check_given('max_lag', max_lag);
    IF max_lag NOT BETWEEN interval '0' AND interval '1 year' THEN
        PERFORM outbox._fail('22023', format('max_lag "%s" is out of range', max_lag), 'Use 0 to 1 year.');
    END IF;
    PERFORM pg_stat_clear_snapshot();
    RETURN QUERY
        SELECT p.severity, p.problem, p.object, p.message,
               -- The server's fixes quote settings that only pg_monitor may read.
               CASE WHEN is_monitor OR p.owner IS NOT NULL THEN outbox._pasteable(p.fix)
                    ELSE '-- Ask a superuser, to whom outbox.diagnose() shows the fix.' END
        FROM (SELECT * FROM outbox._installation_problems()
              UNION ALL SELECT * FROM outbox._setting_problems()
              UNION ALL SELECT * FROM outbox._capacity_problems()
              UNION ALL SELECT * FROM outbox._table_problems()
              UNION ALL SELECT * FROM outbox._retention_problems()
              UNION ALL SELECT * FROM outbox._stream_problems(max_lag)
              UNION ALL SELECT * FROM outbox._wal_problems()
              UNION ALL SELECT * FROM outbox._transaction_problems(max_lag)
              UNION ALL SELECT * FROM outbox._job_problems(max_lag)) p
        WHERE is_monitor OR p.owner IS NULL OR pg_has_role(outbox._caller()::oid, p.owner, 'USAGE')
        ORDER BY p.severity, p.problem COLLATE "C", p.object COLLATE "C", p.message COLLATE "C";
END $$;

CREATE FUNCTION outbox.diagnose(max_lag interval DEFAULT '1min')
RETURNS TABLE (severity text, problem text, object text, message text, fix text)
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.diagnose IS 'A row per problem, with the SQL that fixes it; no rows means healthy';
