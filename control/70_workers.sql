-- What schedulers and relays read and write. They name a stream by its slot, so the relay of a dropped
-- stream cannot touch a new one of the same name.

CREATE VIEW outbox._assignments AS
    SELECT name AS stream, slot_name, owner::oid, revision, NOT paused AND stop_reason IS NULL AS runnable,
           delivered, filtered, dead_lettered, skipped
    FROM outbox._stream_overview WHERE slot_name IS NOT NULL;

CREATE VIEW outbox._relay_settings AS
    SELECT s.name AS stream, s.slot_name, s.revision, k.kind AS sink_kind, k.options AS sink_options,
           s.options ->> 'batch_size' AS batch_size, array_to_string(s.event_types, ',') AS event_types,
           coalesce(s.format, outbox._default_format(k.kind)) AS format,
           s.options - outbox._stream_option_names() AS format_options,
           s.topic, s.filter, s.on_error, s.options ->> 'dead_letter_topic' AS dead_letter_topic,
           s.skip_id, s.skip_reason
    FROM outbox._stream_overview s JOIN outbox._sinks k ON k.name = s.sink
    WHERE NOT s.paused AND s.stop_reason IS NULL;

CREATE VIEW outbox._table_policies AS
    SELECT t.stream, t.outbox::oid, coalesce(overrides ->> 'filter', s.filter) AS filter,
           coalesce(overrides ->> 'on_error', s.on_error) AS on_error,
           coalesce(overrides ->> 'dead_letter_topic', s.options ->> 'dead_letter_topic') AS dead_letter_topic
    FROM outbox._stream_tables t JOIN outbox._streams s ON s.name = t.stream;

CREATE VIEW outbox._relay_leaves AS
    SELECT t.slot_name, h.leaf, h.outbox, h.admission, h.status = 'left' AS has_left,
           (h.pending OR h.must_repeat) AND h.status = 'covered' AS pending, h.awaits_wal,
           h.caught_up_to, h.widened_at, h.former_types, c.relfilenode AS current_file,
           CASE WHEN h.status = 'covered' AND c.relpersistence <> 'p' THEN h.leaf::regclass END AS unlogged
    FROM outbox._stream_states t JOIN outbox._horizons h USING (stream) LEFT JOIN pg_class c ON c.oid = h.leaf
    WHERE h.status <> 'unreadable';

CREATE FUNCTION outbox._stream_of(slot text) RETURNS text
LANGUAGE sql STABLE RETURN (SELECT stream FROM outbox._stream_states WHERE slot_name = slot);

-- The relay chooses its next scan by these. A commit can outdate them, so the statement that hands out a scan's
-- tables checks the order again, and hands out none if it is another scan's turn.
CREATE FUNCTION outbox._requests(slot text, read_to pg_lsn, OUT has_dead_letters boolean, OUT has_replays boolean,
                                 OUT is_gaining_types boolean)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT EXISTS (SELECT FROM outbox._dead_letters
                   WHERE stream = outbox._stream_of(slot) AND (to_forward OR redrive_request IS NOT NULL)),
           EXISTS (SELECT FROM outbox._due_replays WHERE stream = outbox._stream_of(slot) AND due_at <= read_to),
           outbox._is_gaining_types(outbox._stream_of(slot));
END;
