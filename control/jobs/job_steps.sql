-- A job worker (bgworker/jobs/job_worker.cpp) takes each step of a publisher or a backfill in two transactions:
--   1. outbox._claim_job() stores the worker's pid. If the step kills its process, the next worker finds that claim
--      and counts a failure.
--   2. outbox._run_job() adds the events, stores the progress and gives up the claim.
--
-- The second transaction locks the job's row only at its end, so pausing or altering a job never waits for a user's
-- query. Those functions replace the row. The step that is under way then finds its claim gone, and rolls back.

-- Locks the job, unless another worker has claimed it.
CREATE FUNCTION outbox._own_job(job_id bigint) RETURNS outbox._jobs
LANGUAGE sql
BEGIN ATOMIC
    SELECT * FROM outbox._jobs WHERE id = job_id AND coalesce(worker_pid = pg_backend_pid(), true) FOR UPDATE;
END;

-- Records a failed step, and makes the job due again after a growing pause. Returns true if the failure differs from
-- the one before.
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

-- Makes the job due again after its step gave way to a lock, which is no failure. A backfill quarters its chunk each
-- time, until the locked row is alone in it. Only then does it wait for that row.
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
