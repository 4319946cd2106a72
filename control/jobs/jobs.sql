-- Publishers and backfills, and the jobs that run them.
--
-- A job worker (bgworker/jobs/job_worker.cpp) takes a step in two transactions. The first claims the job, so that a
-- step that kills its process counts as a failure. The second adds the events, stores the progress and gives up
-- the claim. It locks nothing here until its end, so managing a job never waits for a user's query: it replaces
-- the job's row, and the step that is under way can no longer commit.

CREATE TABLE outbox._publishers (
    name            text COLLATE "C" PRIMARY KEY,
    owner           regrole NOT NULL,
    event_type      text COLLATE "C" NOT NULL,
    query           text NOT NULL, -- as it was given
    start_at        timestamptz NOT NULL,
    step            interval NOT NULL,
    schedule        text,
    end_at          timestamptz,
    delay           interval NOT NULL,
    time_zone       text NOT NULL,
    whole_windows   boolean NOT NULL,
    catch_up        boolean NOT NULL,
    not_before      timestamptz,
    outbox          regclass NOT NULL,
    stored_query    name NOT NULL,
    paused          boolean NOT NULL,
    published_until timestamptz NOT NULL,
    runs            bigint NOT NULL,
    events          bigint NOT NULL
);

CREATE TYPE outbox._failure AS (code text, message text);

CREATE TABLE outbox._publisher_runs (
    publisher    text COLLATE "C" REFERENCES outbox._publishers ON DELETE CASCADE,
    number       bigint,
    window_start timestamptz NOT NULL,
    window_end   timestamptz,
    started_at   timestamptz NOT NULL,
    duration     interval,
    rows         bigint,
    failure      outbox._failure,
    PRIMARY KEY (publisher, number)
);

CREATE TABLE outbox._backfills (
    relation         regclass,
    event_type       text COLLATE "C",
    condition        text, -- as it was given
    rows_per_second  integer,
    chunk_size       integer NOT NULL,
    stored_condition name, -- a query for the keys that meet it, until the backfill ends
    state            text NOT NULL CHECK (state IN ('running', 'paused', 'cancelled', 'done')),
    -- The primary key that the cursor belongs to. A rename keeps the first of these, and a restore the second.
    key_constraint   oid NOT NULL,
    key_signature    text NOT NULL,
    done_key         text[], -- the cursor
    last_key         text[], -- rows beyond it came later, and were captured
    rows_done        bigint NOT NULL DEFAULT 0,
    events           bigint NOT NULL DEFAULT 0,
    started_at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    finished_at      timestamptz,
    PRIMARY KEY (relation, event_type)
);

SELECT pg_extension_config_dump('outbox._publishers', '');
SELECT pg_extension_config_dump('outbox._backfills', '');

-- Every transaction that began before `settled` has ended. See outbox._advance_watermark().
CREATE TYPE outbox._watermark AS (
    settled   timestamptz,
    candidate timestamptz, -- takes its place when these have ended:
    sessions  text[],      -- virtual transaction ids
    prepared  xid[],
    holder    text         -- what keeps it back, in words
);

-- A row for each publisher or backfill that should run. It is not dumped, and counts only in the database that
-- made it, so a restored or copied one does not run.
CREATE TABLE outbox._jobs (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    database   oid NOT NULL,
    due_at     timestamptz NOT NULL,
    worker_pid integer, -- the claim
    claimed_at timestamptz,
    failures   integer NOT NULL DEFAULT 0, -- in a row
    failure    outbox._failure,
    is_blocked boolean NOT NULL DEFAULT false, -- the last step gave way to a lock
    -- A publisher's:
    publisher  text COLLATE "C" UNIQUE REFERENCES outbox._publishers ON DELETE CASCADE,
    watermark  outbox._watermark,
    window_end timestamptz, -- chosen when the job is claimed, and kept until the window is published
    -- A backfill's:
    relation   regclass,
    event_type text COLLATE "C",
    chunk_rows integer,
    UNIQUE (relation, event_type),
    FOREIGN KEY (relation, event_type) REFERENCES outbox._backfills ON DELETE CASCADE
);

CREATE FUNCTION outbox._this_database() RETURNS oid
LANGUAGE sql STABLE RETURN (SELECT oid FROM pg_database WHERE datname = current_database());

-- An error from a user's SQL may quote a value. Those about privileges, resources, locks and time limits do not.
CREATE FUNCTION outbox._failure_text(failure outbox._failure, owner regrole) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN (failure).code = '42501' OR left((failure).code, 2) IN ('53', '55', '57')
                 OR pg_has_role(owner::oid, 'USAGE')
            THEN (failure).message
            ELSE 'error ' || (failure).code || ', whose message only the owner may read' END;

-- pg_read_all_data reads it past the table's row security, so it has of a failure only what the reader may see.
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
        RAISE WARNING '% cannot run yet: %', what, outbox._job_obstacle()
            USING ERRCODE = '55000', HINT = 'It starts by itself when it can.';
    END IF;
    PERFORM outbox._announce_change();
END $$;

-- As outbox._run_as(), for a query with a result, and with the settings that shape values pinned.
CREATE FUNCTION outbox._rows_as(role regrole, time_zone text, query text) RETURNS SETOF record
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_rows_as';

-- Locks the job, unless another worker has claimed it.
CREATE FUNCTION outbox._own_job(job_id bigint) RETURNS outbox._jobs
LANGUAGE sql
BEGIN ATOMIC
    SELECT * FROM outbox._jobs WHERE id = job_id AND coalesce(worker_pid = pg_backend_pid(), true) FOR UPDATE;
END;

-- True if the failure is not the same as the one before.
CREATE FUNCTION outbox._fail_job(job_id bigint, code text, message text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    job outbox._jobs := outbox._own_job(job_id);
    latest outbox._failure := (code, left(message, 2000));
BEGIN
    UPDATE outbox._jobs
    SET worker_pid = NULL, claimed_at = NULL, failures = failures + 1, failure = latest, is_blocked = false,
        chunk_rows = greatest(chunk_rows / 4, 1),
        due_at = clock_timestamp() + least(interval '1s' * 2 ^ least(failures, 20), interval '5min')
    WHERE id = job.id;
    IF job.publisher IS NOT NULL THEN
        PERFORM outbox._record_run(job, NULL, latest);
    END IF;
    RETURN job.id IS NOT NULL AND job.failure IS DISTINCT FROM latest;
END $$;

-- The step gave way to a lock. A backfill closes in on the row that is in its way, and waits only for that one.
CREATE FUNCTION outbox._postpone_job(job_id bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    job outbox._jobs := outbox._own_job(job_id);
BEGIN
    UPDATE outbox._jobs
    SET worker_pid = NULL, claimed_at = NULL, chunk_rows = greatest(chunk_rows / 4, 1),
        is_blocked = publisher IS NOT NULL OR chunk_rows = 1,
        due_at = clock_timestamp() + CASE WHEN publisher IS NOT NULL THEN interval '1s'
                                          WHEN chunk_rows = 1 THEN interval '100ms' ELSE interval '0' END
    WHERE id = job.id;
END $$;

-- True if there is a step to take.
CREATE FUNCTION outbox._claim_job(job_id bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    job outbox._jobs;
BEGIN
    SELECT * INTO job FROM outbox._jobs WHERE id = job_id AND due_at <= clock_timestamp() FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF job.worker_pid <> pg_backend_pid() THEN
        UPDATE outbox._jobs SET worker_pid = NULL, claimed_at = NULL WHERE id = job_id;
        PERFORM outbox._fail_job(job_id, '57P01',
            'its worker was ended by a shutdown, a crash, a signal or outbox.job_timeout');
        RETURN false;
    ELSIF job.publisher IS NOT NULL AND job.window_end IS NULL THEN
        IF NOT outbox._choose_window(job) THEN
            RETURN false;
        END IF;
    END IF;
    UPDATE outbox._jobs SET worker_pid = pg_backend_pid(), claimed_at = clock_timestamp() WHERE id = job_id;
    RETURN true;
END $$;

-- Ends a step, or rolls it back if the claim is lost. Without a next one, the job is over.
CREATE FUNCTION outbox._release_job(job outbox._jobs, next_due_at timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._jobs
    SET worker_pid = NULL, claimed_at = NULL, failures = 0, failure = NULL, is_blocked = false, window_end = NULL,
        chunk_rows = job.chunk_rows, due_at = coalesce(next_due_at, due_at)
    WHERE id = job.id AND worker_pid = pg_backend_pid() AND claimed_at = job.claimed_at;
    IF NOT FOUND THEN
        RAISE 'the job was changed while it ran' USING ERRCODE = 'serialization_failure';
    ELSIF next_due_at IS NULL THEN
        DELETE FROM outbox._jobs WHERE id = job.id;
    END IF;
END $$;

CREATE FUNCTION outbox._run_job(job_id bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    job outbox._jobs := (SELECT j FROM outbox._jobs j WHERE id = job_id AND worker_pid = pg_backend_pid());
BEGIN
    IF job.publisher IS NOT NULL THEN
        PERFORM outbox._publish_window(job);
    ELSIF job.relation IS NOT NULL THEN
        PERFORM outbox._backfill_chunk(job);
    END IF;
END $$;

-- For the scheduler and the workers.
CREATE VIEW outbox._job_queue AS
    SELECT id, title, due_at,
           ceil(1000 * extract(epoch FROM least(greatest(due_at, now()), now() + interval '1h') - now()))::integer
               AS wait_ms,
           worker_pid IS NULL AND due_at < now() - interval '500ms' AS is_overdue
    FROM outbox._live_jobs;

-- A dump would hold the bare OID, which is somebody else's in another cluster.
CREATE FUNCTION outbox._forget_dropped_owners() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT owner::oid FROM outbox._streams UNION ALL SELECT owner FROM outbox._publishers
               EXCEPT SELECT oid FROM pg_roles EXCEPT SELECT 0) THEN
        UPDATE outbox._streams SET owner = '-' WHERE owner::oid NOT IN (SELECT oid FROM pg_roles);
        UPDATE outbox._publishers SET owner = '-' WHERE owner::oid NOT IN (SELECT oid FROM pg_roles);
    END IF;
END $$;
