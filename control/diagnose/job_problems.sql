-- What outbox.diagnose() finds wrong with publishers and backfills.

-- The views hide from the caller what an error may quote, so it is the caller who reads them.
CREATE FUNCTION outbox._job_error(view_name text, condition text) RETURNS text
LANGUAGE sql
RETURN outbox._query_as(outbox._caller(),
                        format('SELECT max(last_error) FROM outbox.%I WHERE %s', view_name, condition));

CREATE FUNCTION outbox._job_problems(max_lag interval) RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    -- A new publisher is refused for these. 0.1.0 accepted them, and a zone can be set later.
    RETURN QUERY
        SELECT 'error', 'publisher_misses_rows', p.name::text COLLATE "default",
               format('publisher "%s" %s', p.name, cause.message), cause.fix, p.owner::oid
        FROM outbox._publishers p, outbox._zone_of_missed_rows(p, '{}') zone, outbox._unawaited_table(p) remote,
        LATERAL (VALUES
            (zone IS NOT NULL,
             format('reads a column without time zone as UTC, and misses the rows of sessions in time zone "%s"', zone),
             '-- Name the column''s zone in its query with AT TIME ZONE, or give outbox.alter_publisher() a time_zone.'),
            (outbox._publishes_days_early(p), 'publishes a date when its day begins, and misses the rows of that day',
             '-- In its query, cast the bounds to date. For a date that is written in advance, cast the column instead.'),
            (remote IS NOT NULL, format('misses the rows of table %s that another server commits late', remote),
             format(E'-- Choose a delay that covers that server''s transactions and any replication lag:\n'
                    'SELECT outbox.alter_publisher(%L, delay => ''5 minutes'');', p.name))
        ) cause (applies, message, fix)
        WHERE cause.applies AND p.name IN (SELECT publisher FROM outbox._live_jobs);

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
        SELECT 'error', 'publisher_waiting', p.name::text COLLATE "default",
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

-- Jobs that add no events although nothing has failed.
CREATE FUNCTION outbox._idle_job_problems(max_lag interval) RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
DECLARE
    long_ago timestamptz := clock_timestamp() - max_lag;
BEGIN
    RETURN QUERY
        SELECT CASE WHEN greatest(outbox._next_boundary(p, p.published_until) + p.delay, p.not_before) < long_ago
                    THEN 'error' ELSE 'warning' END,
               'publisher_paused', p.name::text COLLATE "default",
               format('publisher "%s" is paused, and has published until %s',
                      p.name, outbox._utc_text(p.published_until)),
               format('SELECT outbox.resume_publisher(%L);', p.name), p.owner::oid
        FROM outbox._publishers p WHERE p.paused AND (p.published_until >= p.end_at) IS NOT TRUE;

    RETURN QUERY
        SELECT 'warning', 'backfill_paused', b.relation::text,
               format('%s is paused', outbox._backfill_title(b.relation, b.event_type)),
               format(E'-- To do without the remaining rows, call outbox.cancel_backfill() instead.\n'
                      'SELECT outbox.resume_backfill(%L, %L);', b.relation, b.event_type),
               c.relowner
        FROM outbox._backfills b JOIN pg_class c ON c.oid = b.relation WHERE b.state = 'paused';

    IF outbox._job_obstacle() IS NOT NULL THEN
        RETURN;
    END IF;
    RETURN QUERY
        SELECT wait.severity, CASE WHEN p.name IS NULL THEN 'backfill_waiting' ELSE 'publisher_waiting' END,
               coalesce(p.name::text COLLATE "default", j.relation::text),
               concat(CASE WHEN p.name IS NULL THEN outbox._backfill_title(j.relation, j.event_type)
                           ELSE format('publisher "%s"', p.name) END, ' ', wait.message),
               wait.fix, coalesce(p.owner::oid, c.relowner)
        FROM outbox._live_jobs j
        LEFT JOIN outbox._publishers p ON p.name = j.publisher LEFT JOIN pg_class c ON c.oid = j.relation,
        LATERAL (VALUES
            -- A step gives way at once and tries again, so only the age of those who may hold the lock tells how long.
            (j.is_blocked AND (EXISTS (SELECT FROM pg_stat_activity
                                       WHERE datname = current_database() AND xact_start < long_ago
                                         AND pid <> pg_backend_pid())
                               OR EXISTS (SELECT FROM pg_prepared_xacts
                                          WHERE database = current_database() AND prepared < long_ago)),
             'error', 'waits for a lock',
             '-- End the transaction that holds it. pg_locks and pg_stat_activity show which are open.'),
            (NOT j.is_blocked AND j.worker_pid IS NULL AND j.due_at < long_ago - interval '2s',
             'error', 'has waited for a worker since ' || outbox._utc_text(j.due_at),
             '-- Raise outbox.max_job_workers, or shorten the steps of other publishers and backfills.'),
            -- It may be a slow query. One that hangs fails at outbox.job_timeout.
            (NOT j.is_blocked AND j.worker_pid IS NOT NULL AND j.claimed_at < long_ago,
             'warning', 'has been in one step since ' || outbox._utc_text(j.claimed_at),
             format(E'-- Let it end, or have it fail and try again:\nSELECT pg_catalog.pg_terminate_backend(%s);',
                    j.worker_pid))
        ) wait (applies, severity, message, fix)
        WHERE wait.applies AND j.failures = 0;
END $$;
