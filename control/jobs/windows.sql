-- A publisher's windows: where they end, when they are due, and their events.
--
-- A transaction that begins at 11:59 stamps its rows 11:59, and may commit at 12:05. If the window up to 12:00 were
-- read at 12:01, those rows would never be published. So a window ends no later than the watermark: a time such that
-- every transaction which began before it has ended.

-- How far the watermark stays behind the clock. The server takes a transaction's start time a moment before
-- pg_stat_activity shows the transaction.
CREATE FUNCTION outbox._watermark_margin() RETURNS interval
LANGUAGE sql IMMUTABLE RETURN interval '1s';

-- The sessions that may yet commit a row of the application, and when their transaction began. If a client sends
-- several transactions in one message, all get that message's time, so query_start counts between them. A session with
-- track_activities off shows no time at all, and is "untracked". Parallel workers are left out, since their leader is
-- listed.
CREATE VIEW outbox._possible_writers AS
    SELECT pid, state = 'disabled' AS is_untracked,
           coalesce(xact_start, CASE WHEN state = 'active' AND backend_type = 'client backend' THEN query_start END)
               AS began_at
    FROM pg_stat_activity
    WHERE datname = current_database()
      AND backend_type NOT IN ('autovacuum worker', 'walsender', 'pg_outbox scheduler', 'pg_outbox relay',
                               'pg_outbox job', 'parallel worker')
      AND (application_name <> 'pg_dump' OR backend_xid IS NOT NULL)
      AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum
                      UNION ALL SELECT pid FROM pg_stat_progress_create_index WHERE command LIKE '%CONCURRENTLY');

-- Moves the watermark, mark.settled, as far forward as is safe now. It never waits: the caller stores the result and
-- calls again.
--
-- The start of the oldest open transaction would do, but nothing tells when a prepared or an untracked one began. So
-- that start is only a candidate, which becomes the watermark after two steps:
--   1. The untracked transactions that were open when it was chosen have ended, or have been prepared.
--   2. The transactions that were prepared at the end of step 1 have ended.
-- Later ones do not count, or steady two-phase traffic would keep the watermark back for ever.
CREATE FUNCTION outbox._advance_watermark(mark outbox._watermark) RETURNS outbox._watermark
LANGUAGE plpgsql AS $$
DECLARE
    is_fresh boolean := mark.candidate IS NULL;
    oldest record;
    open_prepared xid[];
BEGIN
    IF is_fresh THEN
        mark.candidate := clock_timestamp() - outbox._watermark_margin();
        PERFORM pg_stat_clear_snapshot();
        -- A column such as timestamp(0) rounds now(), so a row's time can be up to a second before its transaction.
        SELECT pid, earliest_stamp INTO oldest
        FROM outbox._possible_writers, date_trunc('second', began_at) earliest_stamp
        WHERE earliest_stamp < mark.candidate ORDER BY began_at LIMIT 1;
        mark.candidate := least(mark.candidate, oldest.earliest_stamp);
        mark.holder := 'the transaction of process ' || oldest.pid;
        mark.prepared := NULL;
        mark.sessions := ARRAY(SELECT virtualxid FROM outbox._possible_writers JOIN pg_locks USING (pid)
                               WHERE is_untracked AND virtualxid = virtualtransaction
                                 AND EXISTS (SELECT FROM outbox._possible_writers WHERE is_untracked));
    END IF;

    IF mark.sessions <> '{}' THEN
        SELECT pid INTO oldest FROM pg_locks WHERE virtualxid = ANY (mark.sessions) AND mode = 'ExclusiveLock';
        IF FOUND THEN
            mark.holder := 'the transaction of process ' || oldest.pid;
            RETURN mark;
        END IF;
        mark.sessions := '{}';
    END IF;

    open_prepared := ARRAY(SELECT transaction FROM pg_prepared_xacts
                           WHERE database = current_database() AND coalesce(transaction = ANY (mark.prepared), true)
                           ORDER BY prepared);
    IF open_prepared <> '{}' THEN
        mark.prepared := open_prepared;
        mark.holder := 'prepared transaction ' || open_prepared[1];
        RETURN mark;
    END IF;

    mark.settled := greatest(mark.settled, mark.candidate);
    mark.candidate := NULL;
    RETURN CASE WHEN is_fresh THEN mark ELSE outbox._advance_watermark(mark) END;
END $$;

-- Switches to the publisher's time zone. The calling function must have a SET clause for TimeZone, so that the server
-- restores the setting when it returns.
CREATE FUNCTION outbox._use_time_zone(publisher outbox._publishers) RETURNS text
LANGUAGE sql RETURN set_config('TimeZone', (publisher).time_zone, true);

-- The first start_at + n * step after `moment`, or else end_at. Adding one step at a time would drift after a
-- short month, or a skipped hour.
CREATE FUNCTION outbox._next_boundary(p outbox._publishers, moment timestamptz) RETURNS timestamptz
LANGUAGE plpgsql SET TimeZone = 'UTC' AS $$
DECLARE
    n bigint := floor((extract(epoch FROM moment) - extract(epoch FROM p.start_at)) / extract(epoch FROM p.step));
BEGIN
    PERFORM outbox._use_time_zone(p);
    WHILE p.start_at + p.step * n > moment LOOP
        n := n - 1;
    END LOOP;
    WHILE p.start_at + p.step * n <= moment LOOP
        n := n + 1;
    END LOOP;
    RETURN least(p.start_at + p.step * n, CASE WHEN p.end_at > moment THEN p.end_at END);
END $$;

-- Where the next window ends, given the watermark. NULL if there is none yet.
CREATE FUNCTION outbox._window_end(p outbox._publishers, boundary timestamptz, settled timestamptz)
RETURNS timestamptz LANGUAGE plpgsql SET TimeZone = 'UTC' AS $$
DECLARE
    reach timestamptz;
BEGIN
    PERFORM outbox._use_time_zone(p);
    reach := settled - p.delay;
    IF p.schedule IS NOT NULL THEN
        reach := outbox._cron_tick(p.schedule, reach, -1);
    END IF;
    RETURN CASE WHEN reach >= boundary THEN boundary
                WHEN reach > p.published_until AND NOT p.whole_windows THEN reach END;
END $$;

CREATE FUNCTION outbox._publisher_interval() RETURNS interval
LANGUAGE sql STABLE RETURN current_setting('outbox.publisher_interval')::interval;

-- When the next window can run, unless an open transaction is in its way. NULL after the last one.
CREATE FUNCTION outbox._window_due_at(p outbox._publishers, has_just_run boolean) RETURNS timestamptz
LANGUAGE plpgsql SET TimeZone = 'UTC' AS $$
DECLARE
    instant CONSTANT interval := '1 microsecond';
    reach timestamptz := outbox._next_boundary(p, p.published_until);
BEGIN
    PERFORM outbox._use_time_zone(p);
    IF p.published_until >= p.end_at THEN
        RETURN NULL;
    ELSIF p.schedule IS NOT NULL THEN
        reach := outbox._cron_tick(p.schedule, greatest(
            CASE WHEN p.whole_windows THEN reach ELSE p.published_until + instant END,
            CASE WHEN has_just_run AND NOT p.catch_up THEN now() - p.delay END), 1);
    ELSIF NOT p.whole_windows THEN
        reach := least(reach, p.published_until + outbox._publisher_interval());
    END IF;
    RETURN greatest(reach + p.delay + outbox._watermark_margin(), p.not_before, clock_timestamp());
END $$;

-- Chooses the end of the publisher's next window, stores it in the job and returns true. If no window is ready, it
-- stores when to look again. The window is read by a later transaction, whose snapshot therefore has all that the
-- watermark promises.
CREATE FUNCTION outbox._choose_window(job outbox._jobs) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    p outbox._publishers := (SELECT p FROM outbox._publishers p WHERE name = job.publisher);
    boundary timestamptz := outbox._next_boundary(p, p.published_until);
    mark outbox._watermark := job.watermark;
    chosen timestamptz := outbox._window_end(p, boundary, mark.settled);
    -- The longer a transaction has been in the way, the less often this looks.
    pause interval := least(greatest((now() - coalesce(mark.settled, now())) / 10, interval '300ms'),
                            outbox._publisher_interval());
BEGIN
    IF chosen IS DISTINCT FROM boundary THEN
        mark := outbox._advance_watermark(mark);
        chosen := outbox._window_end(p, boundary, mark.settled);
    END IF;
    IF chosen IS NOT NULL THEN
        mark.holder := NULL;
    END IF;
    UPDATE outbox._jobs
    SET watermark = mark, window_end = chosen,
        due_at = CASE WHEN chosen IS NULL THEN greatest(clock_timestamp() + pause, outbox._window_due_at(p, false))
                      ELSE due_at END
    WHERE id = job.id;
    RETURN chosen IS NOT NULL;
END $$;

-- As emit() writes a key.
CREATE FUNCTION outbox._key_text(key anyelement) RETURNS text
LANGUAGE c STRICT STABLE AS 'MODULE_PATHNAME', 'outbox_key_text';

CREATE FUNCTION outbox._uuid_v5(name_space uuid, name bytea) RETURNS uuid
LANGUAGE c STRICT IMMUTABLE AS 'MODULE_PATHNAME', 'outbox_uuid_v5';

-- Returns SQL for the id, key, headers and payload of a window's events, in the order of the user's query. An event's
-- id must be the same when its window runs again, even if the rows then come in another order. So it is a hash of the
-- window, the row's id or else its key, and the row's number among only those that share that value.
CREATE FUNCTION outbox._window_sql(p outbox._publishers, window_start timestamptz, window_end timestamptz)
RETURNS text LANGUAGE plpgsql SET TimeZone = 'UTC' SET DateStyle = 'ISO' AS $$
DECLARE
    name_space CONSTANT uuid := '5d0c3f0e-6b1a-4f0b-9a53-0b7e1f6d8c42';
    types jsonb := (SELECT jsonb_object_agg(c.name, c.type) FROM outbox._query_columns(p.stored_query) c);
BEGIN
    RETURN format($sql$
        SELECT outbox._uuid_v5(%L, convert_to(concat_ws(' ', %L, row_number() OVER same, identity), 'UTF8')) AS id,
               key, headers, payload
        FROM (SELECT *, coalesce('id ' || id, 'key ' || key) COLLATE "C" AS identity
              FROM (SELECT row_number() OVER () AS place, %s AS id, outbox._key_text(key) AS key,
                           %s::jsonb AS headers, payload::%s AS payload
                    FROM outbox.%I(%L, %L)) given) identified
        WINDOW same AS (PARTITION BY identity ORDER BY place)
        ORDER BY place $sql$,
        name_space, concat_ws(' ', p.name, extract(epoch FROM window_start), extract(epoch FROM window_end)),
        CASE WHEN types ? 'id' THEN 'outbox._key_text(id)' ELSE 'NULL::text' END,
        CASE WHEN types ? 'headers' THEN 'headers' ELSE 'NULL' END,
        CASE WHEN types ->> 'payload' IN ('json', 'jsonb') THEN types ->> 'payload' ELSE 'text' END,
        p.stored_query, window_start, window_end);
END $$;

CREATE FUNCTION outbox._record_run(job outbox._jobs, emitted bigint, failure outbox._failure) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    kept CONSTANT integer := 500;
    p outbox._publishers := (SELECT p FROM outbox._publishers p WHERE name = job.publisher);
BEGIN
    INSERT INTO outbox._publisher_runs
    VALUES (p.name, p.runs + 1, p.published_until, job.window_end, coalesce(job.claimed_at, now()),
            clock_timestamp() - job.claimed_at, emitted, failure);
    DELETE FROM outbox._publisher_runs WHERE publisher = p.name AND number = p.runs + 1 - kept;
    UPDATE outbox._publishers
    SET runs = runs + 1, events = events + coalesce(emitted, 0),
        published_until = CASE WHEN emitted IS NULL THEN published_until ELSE job.window_end END
    WHERE name = p.name;
END $$;

CREATE FUNCTION outbox._publish_window(job outbox._jobs) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    p outbox._publishers := (SELECT p FROM outbox._publishers p WHERE name = job.publisher);
    is_cut boolean;
    emitted bigint;
    due_at timestamptz;
BEGIN
    -- The claim is older than this reading of the publisher, which may have been changed since.
    IF NOT EXISTS (SELECT FROM outbox._jobs WHERE id = job.id) THEN
        RETURN;
    END IF;
    is_cut := job.window_end < outbox._next_boundary(p, p.published_until);
    SELECT count INTO emitted FROM outbox._rows_as(p.owner, p.time_zone, format(
        'SELECT count(outbox.emit(%L, payload, key, headers, id, %s::regclass)) FROM (%s) events',
        replace(p.event_type, '{op}', 'created'), p.outbox::oid,
        outbox._window_sql(p, p.published_until, job.window_end))) result (count bigint);

    p.published_until := job.window_end;
    due_at := outbox._window_due_at(p, true);
    -- A window that was cut short is followed by a pause. Otherwise each old transaction that ends would move the
    -- watermark a little, and cause another tiny window.
    IF is_cut THEN
        due_at := greatest(due_at, clock_timestamp() + least(outbox._publisher_interval(), interval '1s'));
    END IF;
    PERFORM outbox._release_job(job, due_at);
    PERFORM outbox._record_run(job, emitted, NULL);
END $$;
