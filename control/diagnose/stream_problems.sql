-- What outbox.diagnose() finds wrong with streams and their slots.

CREATE FUNCTION outbox._restart_fix(s outbox._stream_overview) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN NOT EXISTS (SELECT FROM pg_roles WHERE oid = (s).owner) THEN
        format('SELECT outbox.alter_stream(%L, owner => pg_catalog.quote_ident(current_user)::pg_catalog.regrole); '
               '-- or another role', (s).name)
    WHEN ((s).sink, (s).owner::oid) NOT IN (TABLE outbox._sink_users) THEN
        format('SELECT outbox.grant_sink(%L, %L);', (s).sink, (s).owner)
    ELSE format('SELECT outbox.resume_stream(%L);', (s).name) END;

-- Since when this database's scheduler has been asked to start relays, and has not. NULL if it owes nothing.
CREATE FUNCTION outbox._scheduler_awaited_since() RETURNS timestamptz
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_scheduler_awaited_since';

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
        FROM outbox._stream_outboxes h JOIN outbox._streams s ON s.name = h.stream JOIN pg_roles r ON r.oid = s.owner
        JOIN pg_class c ON c.oid = h.outbox
        WHERE NOT h.is_readable;

    RETURN QUERY
        SELECT p.severity, p.problem, s.name::text COLLATE "default",
               format('stream "%s" %s', s.name, p.message), p.fix, s.owner::oid
        FROM outbox._stream_overview s JOIN outbox.status t ON t.stream = s.name,
        LATERAL (VALUES
            (s.stop_reason IS NOT NULL, 'error', 'stream_stopped', 'is stopped: ' || s.stop_reason,
             outbox._restart_fix(s)),
            (t.state = 'paused', CASE WHEN t.lag > max_lag THEN 'error' ELSE 'warning' END, 'stream_paused',
             concat('is paused', ', and its slot keeps ' || pg_size_pretty(t.retained_wal_bytes) || ' of WAL',
                    '. Events have waited for ' || nullif(date_trunc('second', t.lag), '0')),
             format('SELECT outbox.resume_stream(%L);', s.name)),
            (t.state = 'blocked', 'error', 'stream_blocked',
             format('is blocked by event %s: %s', t.blocked_event_id, t.last_error),
             format(E'-- Remove the cause, or make the event a dead letter:\nSELECT outbox.skip_event(%L, %L);',
                    s.name, t.blocked_event_id)),
            (t.state = 'retrying', 'error', 'stream_retrying',
             concat('cannot deliver', ' event ' || t.blocked_event_id, ': ', t.last_error,
                    '. Events have waited for ' || nullif(date_trunc('second', t.lag), '0')),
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
            -- Without a relay, nothing measures its lag.
            (t.state = 'starting' AND t.relay_pid IS NULL AND t.last_error IS NULL
             AND outbox._scheduler_awaited_since() < clock_timestamp() - greatest(max_lag, interval '1s'),
             'error', 'stream_failing',
             'cannot start: no scheduler has answered since ' || outbox._utc_text(outbox._scheduler_awaited_since()),
             format(E'-- See in pg_stat_activity and the log why the pg_outbox launcher or scheduler hangs. Then:\n'
                    'SELECT outbox.wait_for_delivery(%L);', s.name)),
            -- A catch-up may well take longer, unless something holds it up.
            (t.state IN ('starting', 'catching_up', 'streaming') AND t.lag > max_lag,
             CASE WHEN t.state = 'catching_up' AND t.last_error IS NULL THEN 'warning' ELSE 'error' END, 'stream_lagging',
             concat('is ', date_trunc('second', t.lag), ' behind', ': ' || t.last_error),
             concat(CASE WHEN t.last_error IS NOT NULL THEN E'-- End what it waits for. Then:\n'
                         ELSE E'-- If the lag keeps growing, tune the sink or divide the stream.\n'
                    END,
                    format('SELECT outbox.wait_for_delivery(%L, ''10min'');', s.name)))
        ) p (applies, severity, problem, message, fix)
        WHERE p.applies;
END $$;

-- A stray bad event is a warning, since on_error has provided for it. It is an error while nothing of its type arrives.
CREATE FUNCTION outbox._bad_event_problems(max_lag interval) RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
        SELECT CASE WHEN last.is_ongoing THEN 'error' ELSE 'warning' END, 'events_skipped',
               s.name::text COLLATE "default",
               concat(format('stream "%s" skipped an event at %s', s.name, outbox._utc_text(last.noted_at)),
                      CASE WHEN last.is_ongoing THEN ', and has delivered none of its type since' END,
                      ': ', last.cause),
               format(E'-- Remove the cause, and outbox.replay() sends the retained rows again. To accept the loss:\n'
                      'SELECT outbox.resume_stream(%L);', s.name),
               s.owner::oid
        FROM outbox._last_bad_events last JOIN outbox._streams s ON s.name = last.stream
        WHERE last.on_error = 'skip' AND (last.is_ongoing OR clock_timestamp() - last.noted_at < 10 * max_lag);

    RETURN QUERY
        SELECT CASE WHEN last.is_ongoing THEN 'error' ELSE 'warning' END, 'dead_letters',
               s.name::text COLLATE "default",
               concat(format('stream "%s" has %s dead letter%s', s.name, letters.count,
                             CASE WHEN letters.count > 1 THEN 's' END),
                      CASE WHEN last.is_ongoing
                           THEN ', and has delivered no event of the last one''s type since: ' || last.cause END),
               format(E'-- outbox.dead_letters says why. Remove the cause, or call outbox.discard_dead_letters().\n'
                      'SELECT outbox.redrive(%L);', s.name),
               s.owner::oid
        FROM (SELECT stream, count(*) FROM outbox._dead_letters GROUP BY stream) letters
        JOIN outbox._streams s ON s.name = letters.stream
        LEFT JOIN outbox._last_bad_events last ON (last.stream, last.on_error) = (s.name, 'dead_letter');
END $$;

-- A stream may be declared ahead of its outboxes. A mistake is likelier once it carries none of those that exist, or
-- one of them has no stream.
CREATE FUNCTION outbox._pattern_problems() RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
        SELECT CASE WHEN (SELECT bool_and(NOT outbox._may_hold(o, s.event_types))
                                 OR bool_or(NOT EXISTS (SELECT FROM outbox._streams other
                                                        WHERE outbox._may_hold(o, other.event_types)))
                          FROM outbox._outboxes o) THEN 'error' ELSE 'warning' END,
               'unmatched_pattern', s.name::text COLLATE "default",
               format('stream "%s" waits for events that no outbox has: nothing matches %s', s.name, u.patterns),
               CASE WHEN EXISTS (TABLE outbox._outboxes) THEN
                        format(E'-- Create the outbox, or correct the patterns. This guess may send other events:\n'
                               'SELECT outbox.alter_stream(%L, event_types => %L);', s.name,
                               ARRAY(SELECT DISTINCT CASE WHEN pattern = ANY (u.patterns)
                                                          THEN coalesce(outbox._nearest_pattern(pattern), pattern)
                                                          ELSE pattern END
                                     FROM unnest(s.event_types) pattern ORDER BY 1))
                    ELSE '-- Create the outbox, for example with outbox.capture() or outbox.create_event_type().' END,
               s.owner::oid
        FROM (SELECT stream, array_agg(pattern ORDER BY pattern) AS patterns
              FROM outbox._unmatched_patterns GROUP BY stream) u
        JOIN outbox._streams s ON s.name = u.stream;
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

    RETURN QUERY
        SELECT 'error', 'client_slot_lost', slot_name::text COLLATE "default",
               format('the server has invalidated replication slot "%s", so its client gets no more events', slot_name),
               format(E'-- A new slot has only what commits after it is made.\n'
                      'SELECT pg_catalog.pg_drop_replication_slot(%L);', slot_name),
               NULL::oid
        FROM outbox._client_slots JOIN pg_replication_slots USING (slot_name) WHERE wal_status = 'lost';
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
