-- Changes of configuration take turns, and tell the workers.

CREATE VIEW outbox._new_copy AS
    SELECT format('this cluster was restored or copied from a backup at %s, and its original may still be sending',
                  to_char(outbox._copied_at() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS "UTC"')) AS reason
    FROM outbox._configuration WHERE outbox._copied_at() > coalesce(copied_at, '-infinity');

-- Stops the streams and jobs that a copy of the cluster came with. The scheduler calls it before it starts any, and so
-- does each change of configuration, which would otherwise be undone. Stored here, the verdict also reaches standbys
-- and survives pg_upgrade.
CREATE FUNCTION outbox._stop_if_copied() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    reason text := (TABLE outbox._new_copy);
BEGIN
    IF reason IS NULL THEN
        RETURN;
    END IF;
    UPDATE outbox._configuration SET copied_at = outbox._copied_at() WHERE copied_at IS DISTINCT FROM outbox._copied_at();
    IF FOUND THEN
        UPDATE outbox._stream_states
        SET timeline = NULL, gives_up_slot = false,
            stop_reason = coalesce(stop_reason || '. Also, ' || reason, outbox._with_resumption(reason, stream));
        UPDATE outbox._jobs SET database = 0;
        PERFORM outbox._announce_change();
    END IF;
END $$;

CREATE FUNCTION outbox._with_resumption(reason text, stream text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN reason || '. To go on with the rows that are in its outboxes, run SELECT outbox.resume_stream('
    || quote_literal(stream) || ')';

CREATE FUNCTION outbox._lock_configuration() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._configuration SET changed_by = pg_current_xact_id()
    WHERE changed_by IS DISTINCT FROM pg_current_xact_id();
    -- A commit frees the row before it invalidates caches, and this lock after. Privileges are read from caches.
    PERFORM outbox._lock_as_object('outbox._configuration');
    IF outbox._copied_at() IS NOT NULL THEN
        PERFORM outbox._stop_if_copied();
    END IF;
END $$;

CREATE FUNCTION outbox._count_streams() RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    DELETE FROM outbox._stream_count WHERE streams <> (SELECT count(*) FROM outbox._streams);
    INSERT INTO outbox._stream_count
    SELECT count(*) FROM outbox._streams HAVING NOT EXISTS (TABLE outbox._stream_count);
END;

-- Relays see the change in the WAL, in commit order, and the commit wakes the scheduler.
CREATE FUNCTION outbox._announce_change() RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_announce_change';

-- How every function that manages a table's outboxes or captures starts. Only its owner gets to take a lock.
CREATE FUNCTION outbox._start_managing(relation regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._require_admin();
    PERFORM outbox._require_owner(relation);
    PERFORM outbox._lock_configuration();
END $$;
