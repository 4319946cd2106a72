-- What a publisher would do, is doing and has done.

CREATE FUNCTION outbox._preview_publisher(name text, window_start timestamptz, window_end timestamptz)
RETURNS TABLE (id uuid, key text, headers jsonb, payload json) LANGUAGE plpgsql AS $$
DECLARE
    p outbox._publishers := outbox._own_publisher(name);
BEGIN
    PERFORM outbox._check_moment('window_start', window_start), outbox._check_moment('window_end', window_end);
    window_start := coalesce(window_start, p.published_until);
    window_end := coalesce(window_end, outbox._next_boundary(p, window_start));
    IF window_end <= window_start THEN
        PERFORM outbox._fail('22023',
            format('window_end "%s" is not after window_start "%s"', window_end, window_start),
            'Without window_start, the window starts where the publisher stands.');
    END IF;
    RETURN QUERY SELECT * FROM outbox._rows_as(p.owner, p.time_zone, format(
        'SELECT id, key, headers, payload::json FROM (%s) events '
        'WHERE outbox.check_event(key, NULL, headers, payload::json)', outbox._window_sql(p, window_start, window_end)))
        events (id uuid, key text, headers jsonb, payload json);
END $$;

CREATE FUNCTION outbox.preview_publisher(name text, window_start timestamptz DEFAULT NULL,
                                         window_end timestamptz DEFAULT NULL)
RETURNS TABLE (id uuid, key text, headers jsonb, payload json)
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.preview_publisher IS 'The events that a window would emit, by default the next one';

CREATE VIEW outbox.publishers WITH (security_barrier) AS
    SELECT p.name,
           CASE WHEN p.published_until >= p.end_at THEN 'done'
                WHEN p.paused THEN 'paused'
                WHEN stop.reason IS NOT NULL THEN 'stopped'
                WHEN j.failures > 0 THEN 'retrying'
                WHEN j.worker_pid IS NOT NULL THEN 'running'
                ELSE 'waiting' END AS state,
           p.published_until, CASE WHEN stop.reason IS NULL THEN j.due_at END AS next_run_at,
           CASE WHEN stop.reason IS NULL THEN coalesce(j.waiting_for, (j.watermark).holder) END AS waiting_for,
           j.worker_pid, p.events, coalesce(j.failures, 0) AS failures,
           coalesce(stop.reason, outbox._failure_text(j.failure, p.owner)) AS last_error,
           p.owner, p.event_type, p.outbox, p.query, p.start_at, p.step, p.schedule, p.end_at, p.delay, p.time_zone,
           p.whole_windows, p.catch_up, p.not_before
    FROM outbox._publishers p LEFT JOIN outbox._live_jobs j ON j.publisher = p.name,
         LATERAL (SELECT CASE
             WHEN p.paused OR p.published_until >= p.end_at THEN NULL
             WHEN NOT EXISTS (SELECT FROM pg_roles WHERE oid = p.owner) THEN
                 format('its owner was dropped. Name another with SELECT outbox.alter_publisher(%L, owner => ...)',
                        p.name)
             WHEN j.id IS NULL THEN
                 format('it was restored or copied from another database. To go on, run '
                        'SELECT outbox.resume_publisher(%L)', p.name)
             ELSE outbox._job_obstacle() END) stop (reason)
    WHERE pg_has_role(p.owner::oid, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW outbox.publishers IS 'A row per publisher: how far it has come, what is in its way, and its settings';

CREATE VIEW outbox.publisher_runs WITH (security_barrier) AS
    SELECT r.publisher, r.number, r.window_start, r.window_end, r.started_at, r.duration, r.rows,
           outbox._failure_text(r.failure, p.owner) AS error
    FROM outbox._publisher_runs r JOIN outbox._publishers p ON p.name = r.publisher
    WHERE pg_has_role(p.owner::oid, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW outbox.publisher_runs IS 'The last 500 runs of each publisher, failed ones too';
