-- What publishers and backfills share: the job that runs each, and the queue of those jobs.

CREATE FUNCTION outbox._this_database() RETURNS oid
LANGUAGE sql STABLE RETURN (SELECT oid FROM pg_database WHERE datname = current_database());

-- A failure's message, as the current user may see it. An error from a user's SQL may quote a value, so only the job's
-- owner gets it. Errors about privileges, resources, locks and time limits quote none.
CREATE FUNCTION outbox._failure_text(failure outbox._failure, owner regrole) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN (failure).code = '42501' OR left((failure).code, 2) IN ('53', '55', '57')
                 OR pg_has_role(owner::oid, 'USAGE')
            THEN (failure).message
            ELSE 'error ' || (failure).code || ', whose message only the owner may read' END;

-- The jobs that may run in this database. pg_read_all_data can read this view despite the row security of outbox._jobs,
-- so failures go through outbox._failure_text().
CREATE VIEW outbox._live_jobs AS
    SELECT j.id, j.due_at, j.worker_pid, j.failures, j.publisher, j.watermark, j.relation, j.event_type,
           j.is_blocked, j.claimed_at,
           ROW((j.failure).code, outbox._failure_text(j.failure, coalesce(p.owner, c.relowner)))::outbox._failure
               AS failure,
           coalesce('publisher ' || j.publisher, format('backfill %s of %s', j.event_type, j.relation)) AS title,
           CASE WHEN j.is_blocked THEN 'a lock'
                WHEN j.worker_pid IS NULL AND j.due_at < clock_timestamp() - interval '2s'
                    THEN 'a worker: see outbox.max_job_workers and max_worker_processes'
           END AS waiting_for
    FROM outbox._jobs j LEFT JOIN outbox._publishers p ON p.name = j.publisher
    LEFT JOIN pg_class c ON c.oid = j.relation
    WHERE j.database = outbox._this_database() AND (p.name IS NULL OR p.owner::oid IN (SELECT oid FROM pg_roles));

CREATE FUNCTION outbox._job_obstacle() RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN outbox._obstacle() ~ 'shared_preload_libraries|ALTER EXTENSION' THEN outbox._obstacle()
            WHEN pg_is_in_recovery() THEN 'this server is a standby: publishers and backfills run once it is promoted'
            WHEN NOT current_setting('outbox.enabled')::boolean
                THEN 'outbox.enabled is off: turn it on and reload the configuration' END;

CREATE FUNCTION outbox._announce_job(what text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF outbox._job_obstacle() IS NOT NULL THEN
        PERFORM outbox._warn(format('%s cannot run yet: %s', what, outbox._job_obstacle()),
            'It starts by itself when it can.',
            sqlstate => '55000');
    END IF;
    PERFORM outbox._announce_change();
END $$;

-- As outbox._run_as(), for a query with a result, and with the settings that shape values pinned.
CREATE FUNCTION outbox._rows_as(role regrole, time_zone text, query text) RETURNS SETOF record
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_rows_as';

-- Ends a step, or rolls it back if the claim is lost. Without a next one, the job is over.
CREATE FUNCTION outbox._release_job(job outbox._jobs, next_due_at timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._jobs
    SET worker_pid = NULL, claimed_at = NULL, failures = 0, failure = NULL, is_blocked = false, window_end = NULL,
        chunk_rows = job.chunk_rows, due_at = coalesce(next_due_at, due_at)
    WHERE id = job.id AND worker_pid = pg_backend_pid() AND claimed_at = job.claimed_at;
    IF NOT FOUND THEN
        PERFORM outbox._fail('40001', 'the job was changed while it ran', NULL);
    ELSIF next_due_at IS NULL THEN
        DELETE FROM outbox._jobs WHERE id = job.id;
    END IF;
END $$;

-- For the scheduler and the workers.
CREATE VIEW outbox._job_queue AS
    SELECT id, title, due_at,
           ceil(1000 * extract(epoch FROM least(greatest(due_at, now()), now() + interval '1h') - now()))::integer
               AS wait_ms,
           worker_pid IS NULL AND due_at < now() - interval '500ms' AS is_overdue
    FROM outbox._live_jobs;

-- Clears the owner of the streams and publishers whose role has been dropped. A dump would otherwise hold that role's
-- bare OID, which may be another role's in the cluster that it is restored to.
CREATE FUNCTION outbox._forget_dropped_owners() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT owner::oid FROM outbox._streams UNION ALL SELECT owner FROM outbox._publishers
               EXCEPT SELECT oid FROM pg_roles EXCEPT SELECT 0) THEN
        UPDATE outbox._streams SET owner = '-' WHERE owner::oid NOT IN (SELECT oid FROM pg_roles);
        UPDATE outbox._publishers SET owner = '-' WHERE owner::oid NOT IN (SELECT oid FROM pg_roles);
    END IF;
END $$;
