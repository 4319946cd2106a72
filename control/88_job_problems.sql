-- What outbox.diagnose() finds wrong with publishers and backfills.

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
