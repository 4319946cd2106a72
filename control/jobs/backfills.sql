-- Backfills: managing them, and their view.

CREATE FUNCTION outbox._backfill_title(relation regclass, event_type text) RETURNS text
LANGUAGE sql STABLE RETURN format('backfill "%s" of table %s', event_type, relation);

-- Replaces or removes the job, and so rolls back a chunk that is under way.
CREATE FUNCTION outbox._set_backfill_job(b outbox._backfills, may_run boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    first_chunk_rows CONSTANT integer := 500;
BEGIN
    DELETE FROM outbox._jobs WHERE (relation, event_type) = (b.relation, b.event_type);
    IF may_run THEN
        INSERT INTO outbox._jobs (database, due_at, relation, event_type, chunk_rows)
        VALUES (outbox._this_database(), clock_timestamp(), b.relation, b.event_type,
                least(first_chunk_rows, b.chunk_size));
        PERFORM outbox._announce_job(outbox._backfill_title(b.relation, b.event_type));
    ELSE
        PERFORM outbox._announce_change();
    END IF;
END $$;

CREATE FUNCTION outbox._remove_backfill(captured regclass, captured_type text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    stored name;
BEGIN
    DELETE FROM outbox._jobs WHERE (relation, event_type) = (captured, captured_type);
    DELETE FROM outbox._backfills WHERE (relation, event_type) = (captured, captured_type)
    RETURNING stored_condition INTO stored;
    PERFORM outbox._drop_query(stored);
END $$;

CREATE FUNCTION outbox._forget_backfill() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM outbox._remove_backfill(OLD.relation, OLD.event_type);
    RETURN NULL;
END $$;

CREATE TRIGGER forget_backfill AFTER DELETE ON outbox._captures FOR EACH ROW EXECUTE FUNCTION outbox._forget_backfill();
ALTER TABLE outbox._captures ENABLE ALWAYS TRIGGER forget_backfill;

-- The backfill of a capture that the caller owns, or nulls. No chunk can commit while its job is locked.
CREATE FUNCTION outbox._chosen_backfill(captured regclass, captured_type text, required boolean)
RETURNS outbox._backfills LANGUAGE plpgsql AS $$
DECLARE
    b outbox._backfills;
BEGIN
    PERFORM outbox._chosen_capture(captured, captured_type, true);
    PERFORM FROM outbox._jobs WHERE (relation, event_type) = (captured, captured_type) FOR UPDATE;
    SELECT * INTO b FROM outbox._backfills WHERE (relation, event_type) = (captured, captured_type);
    IF required AND NOT FOUND THEN
        PERFORM outbox._fail('42704', format('%s does not exist', outbox._backfill_title(captured, captured_type)),
                             'Start it with outbox.backfill().');
    END IF;
    RETURN b;
END $$;

CREATE FUNCTION outbox._check_backfill_pace(rows_per_second integer, chunk_size integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._check_given('chunk_size', chunk_size);
    IF rows_per_second < 1 THEN
        PERFORM outbox._fail('22023', format('rows_per_second %s is too small', rows_per_second),
                             'Use 1 or more, or NULL for no limit.');
    ELSIF chunk_size NOT BETWEEN 1 AND 1000000 THEN
        PERFORM outbox._fail('22023', format('chunk_size %s is out of range', chunk_size), 'Use 1 to 1000000.');
    END IF;
END $$;

CREATE FUNCTION outbox._store_backfill_condition(relation regclass, event_type text, condition text,
                                                 key outbox._key_column[])
RETURNS name LANGUAGE plpgsql STRICT AS $$
BEGIN
    -- A function's only column would be taken apart if it is composite.
    RETURN outbox._store_query(outbox._backfill_title(relation, event_type),
        'Let the backfill finish, or call outbox.cancel_backfill().', outbox._owner(relation), '{}',
        format(E'SELECT %s, true AS "is wanted" FROM %s WHERE (%s\n)', outbox._key_list(key), relation, condition));
EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception OR feature_not_supported THEN
    PERFORM outbox._fail(SQLSTATE, regexp_replace(SQLERRM, '^invalid query', 'invalid condition'),
                         'Write a boolean expression on the table''s columns. It runs as the table''s owner.');
END $$;

CREATE FUNCTION outbox._backfill(relation regclass, event_type text, condition text, restart boolean,
                                 rows_per_second integer DEFAULT NULL, chunk_size integer DEFAULT 10000)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    b outbox._backfills := outbox._chosen_backfill(relation, event_type, false);
    key record;
BEGIN
    PERFORM outbox._check_backfill_pace(rows_per_second, chunk_size);
    IF b.state <> 'cancelled' AND restart IS NOT TRUE THEN
        IF b.condition IS DISTINCT FROM condition THEN
            PERFORM outbox._fail('42710',
                format('%s already exists with condition %s, not %s', outbox._backfill_title(relation, event_type),
                       quote_nullable(b.condition), quote_nullable(condition)),
                'Add restart => true to start again.');
        ELSIF b.state = 'done' THEN
            PERFORM outbox._notice(format('%s is done, skipping', outbox._backfill_title(relation, event_type)),
                'Add restart => true to run it again.');
        ELSIF (b.rows_per_second, b.chunk_size) IS DISTINCT FROM (rows_per_second, chunk_size) THEN
            PERFORM outbox._notice(
                format('%s keeps its rows_per_second and chunk_size', outbox._backfill_title(relation, event_type)),
                'outbox.alter_backfill() changes them.');
        END IF;
        RETURN;
    END IF;

    PERFORM outbox._lock_own_table(relation, 'AccessShareLock');
    key := outbox._key_of(relation);
    PERFORM outbox._remove_backfill(relation, event_type);
    INSERT INTO outbox._backfills AS new (relation, event_type, condition, rows_per_second, chunk_size,
                                          stored_condition, state, key_constraint, key_signature)
    VALUES ($1, $2, $3, $5, $6, outbox._store_backfill_condition($1, $2, $3, key.columns), 'running',
            key.key_constraint, key.signature)
    RETURNING new.* INTO b;
    PERFORM outbox._set_backfill_job(b, true);
END $$;

CREATE FUNCTION outbox.backfill(relation regclass, event_type text, condition text DEFAULT NULL,
                                restart boolean DEFAULT false, rows_per_second integer DEFAULT NULL,
                                chunk_size integer DEFAULT 10000)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.backfill IS
    'Emits the existing rows of a captured table as snapshot events, in the background';

CREATE FUNCTION outbox._alter_backfill(relation regclass, event_type text, rows_per_second integer, chunk_size integer,
                                       reset text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    b outbox._backfills := jsonb_populate_record(outbox._chosen_backfill(relation, event_type, true),
        outbox._alterations(jsonb_build_object('rows_per_second', rows_per_second, 'chunk_size', chunk_size),
                            reset, '{"chunk_size": 10000}'));
BEGIN
    PERFORM outbox._check_backfill_pace(b.rows_per_second, b.chunk_size);
    UPDATE outbox._backfills stored SET rows_per_second = b.rows_per_second, chunk_size = b.chunk_size
    WHERE (stored.relation, stored.event_type) = ($1, $2);
END $$;

CREATE FUNCTION outbox.alter_backfill(relation regclass, event_type text, rows_per_second integer DEFAULT NULL,
                                      chunk_size integer DEFAULT NULL, reset text[] DEFAULT NULL)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.alter_backfill IS 'Changes the pace of a backfill, from its next chunk on';

CREATE FUNCTION outbox._switch_backfill(b outbox._backfills, may_run boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._backfills SET state = CASE WHEN may_run THEN 'running' ELSE 'paused' END
    WHERE (relation, event_type) = (b.relation, b.event_type) AND finished_at IS NULL;
    IF FOUND THEN
        PERFORM outbox._set_backfill_job(b, may_run);
    ELSIF may_run AND b.state = 'cancelled' THEN
        PERFORM outbox._fail('55000', format('%s was cancelled', outbox._backfill_title(b.relation, b.event_type)),
                             'outbox.backfill() starts it again.');
    END IF;
END $$;

CREATE FUNCTION outbox._pause_backfill(relation regclass, event_type text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._switch_backfill(outbox._chosen_backfill(relation, event_type, true), false);
END $$;

CREATE FUNCTION outbox.pause_backfill(relation regclass, event_type text) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.pause_backfill IS 'Stops a backfill, which keeps its place';

CREATE FUNCTION outbox._resume_backfill(relation regclass, event_type text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._switch_backfill(outbox._chosen_backfill(relation, event_type, true), true);
END $$;

CREATE FUNCTION outbox.resume_backfill(relation regclass, event_type text) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.resume_backfill IS
    'Goes on with a paused or restored backfill, or retries a failing one now';

CREATE FUNCTION outbox._cancel_backfill(relation regclass, event_type text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    b outbox._backfills := outbox._chosen_backfill(relation, event_type, true);
BEGIN
    IF b.finished_at IS NULL THEN
        PERFORM outbox._set_backfill_job(b, false);
        PERFORM outbox._end_backfill(b, 'cancelled');
    END IF;
END $$;

CREATE FUNCTION outbox.cancel_backfill(relation regclass, event_type text) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.cancel_backfill IS 'Ends a backfill for good; the events that it has added stay';

-- From the statistics, and without a lock.
CREATE FUNCTION outbox._estimated_rows(relation regclass) RETURNS bigint
LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE tree (member) AS (
        SELECT relation::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = member)
    SELECT sum(greatest(reltuples::bigint, pg_stat_get_live_tuples(oid)))
    FROM tree JOIN pg_class ON oid = member WHERE relkind = 'r';
END;

CREATE VIEW outbox.backfills WITH (security_barrier) AS
    SELECT b.relation, b.event_type,
           CASE WHEN stop.reason IS NOT NULL THEN 'stopped'
                WHEN j.failures > 0 THEN 'retrying'
                ELSE b.state END AS state,
           b.rows_done, total.rows AS rows_total,
           CASE WHEN b.state = 'done' THEN 100
                ELSE least(round(100.0 * b.rows_done / greatest(total.rows, 1), 1), 99.9) END AS percent,
           b.events, b.started_at, b.finished_at, CASE WHEN stop.reason IS NULL THEN j.waiting_for END AS waiting_for,
           coalesce(stop.reason, outbox._failure_text(j.failure, c.relowner)) AS last_error,
           b.condition, b.rows_per_second, b.chunk_size
    FROM outbox._backfills b JOIN pg_class c ON c.oid = b.relation
    LEFT JOIN outbox._live_jobs j ON (j.relation, j.event_type) = (b.relation, b.event_type),
         LATERAL (SELECT CASE WHEN b.state = 'done' THEN b.rows_done
                              ELSE greatest(outbox._estimated_rows(b.relation), b.rows_done) END) total (rows),
         LATERAL (SELECT CASE
             WHEN b.state <> 'running' THEN NULL
             WHEN j.id IS NULL THEN
                 format('it was restored or copied from another database. To go on, run '
                        'SELECT outbox.resume_backfill(%L, %L)', b.relation, b.event_type)
             ELSE outbox._job_obstacle() END) stop (reason)
    WHERE pg_has_role(c.relowner, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW outbox.backfills IS 'A row per backfill: how far it has come, and what is in its way';
