-- What workers note of a stream's health, so that it outlasts a restart and reaches standbys.

CREATE FUNCTION outbox._note_bad_event(slot text, on_error text, cause text, type_hash bigint) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO outbox._last_bad_events
    SELECT stream, $2, now(), $3, $4, true FROM outbox._stream_states WHERE slot_name = slot FOR KEY SHARE
    ON CONFLICT (stream, on_error) DO UPDATE
    SET noted_at = excluded.noted_at, cause = excluded.cause, type_hash = excluded.type_hash, is_ongoing = true;
END;

-- Unlike pg_relation_size(), this takes no lock.
CREATE FUNCTION outbox._has_pages(relation oid) RETURNS boolean
LANGUAGE sql
RETURN coalesce((pg_stat_file(pg_relation_filepath(relation), true)).size > 0, false);

-- Where a stream's waiting events may be: among rows that it has yet to scan, or in the WAL after `settled_to`.
-- Their transactions began after `restart_lsn`, which is NULL if the stream has no usable slot.
CREATE VIEW outbox._backlog_places AS
    SELECT t.slot_name, b.since, slot.restart_lsn, greatest(t.settled_to, slot.confirmed_flush_lsn) AS settled_to,
           EXISTS (SELECT FROM outbox._coverage c
                   WHERE c.stream = t.stream
                     AND CASE WHEN c.scans && '{added_types,replay}' THEN true
                              WHEN c.scans <> '{}' OR slot.restart_lsn IS NULL
                              THEN outbox._has_pages(c.member) END) AS owes_rows
    FROM outbox._stream_states t
    LEFT JOIN outbox._backlogs b ON b.stream = t.stream
    LEFT JOIN pg_replication_slots slot
           ON slot.slot_name = t.slot_name AND t.slot_is_ready AND slot.wal_status <> 'lost';

-- The changes that give a stream events. The WAL names the table of a TRUNCATE by its OID, and any other by its file.
CREATE VIEW outbox._event_sources AS
    SELECT t.slot_name, operation, CASE operation WHEN 'truncate' THEN c.oid ELSE c.relfilenode END AS target
    FROM outbox._stream_states t
    JOIN outbox._coverage h ON h.stream = t.stream
    JOIN outbox._outboxes o ON o.relation = h.outbox
    JOIN pg_class c ON c.oid = h.member,
         unnest(o.operations) operation;
