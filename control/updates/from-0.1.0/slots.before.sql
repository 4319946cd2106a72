-- A slot now moves only to a position that was stored first. 0.1.0 stored it when a relay ended in order, and
-- otherwise left NULL, under which the next relay trusts the slot as 0.1.0 did.
ALTER TABLE outbox._stream_states RENAME released_at TO settled_to;
ALTER TABLE outbox._stream_states ADD catalog_xmin xid, ADD gap text, ADD gives_up_slot boolean NOT NULL DEFAULT false;

-- A stream that 0.1.0 stopped without a slot gets none until it is resumed, and so does not begin to keep WAL.
UPDATE outbox._stream_states SET timeline = NULL WHERE NOT slot_is_ready;

-- 0.1.0 kept no copies of deleted rows, and let outboxes be truncated. So only its slot is sure to have a backlog.
ALTER TABLE outbox._stream_states ADD keeps_slot_to pg_lsn;
UPDATE outbox._stream_states SET keeps_slot_to = pg_current_wal_insert_lsn() WHERE slot_is_ready;

ALTER TABLE outbox._configuration ADD copied_at timestamptz;
