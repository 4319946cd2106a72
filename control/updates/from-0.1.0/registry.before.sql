-- The registry gives up its primary key, so that pg_repack leaves it alone. It gains a column at its end. Its rows and
-- other columns stay as they are, because decoding reads them for older WAL.
ALTER TABLE outbox._outboxes DROP CONSTRAINT _outboxes_pkey;
ALTER TABLE outbox._outboxes
    ALTER relation DROP NOT NULL,
    ADD UNIQUE (relation),
    ADD CHECK (relation IS NOT NULL),
    ADD delete_lacks text,
    ALTER delete_lacks SET STORAGE PLAIN,
    REPLICA IDENTITY FULL;
