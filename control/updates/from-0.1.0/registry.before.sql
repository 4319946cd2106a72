-- The registry gives up its primary key, so that pg_repack leaves it alone. Its rows and columns stay as they
-- are, because decoding reads them for older WAL.
ALTER TABLE outbox._outboxes DROP CONSTRAINT _outboxes_pkey;
ALTER TABLE outbox._outboxes
    ALTER relation DROP NOT NULL,
    ADD UNIQUE (relation),
    ADD CHECK (relation IS NOT NULL),
    ADD delete_lacks text,
    REPLICA IDENTITY FULL;
