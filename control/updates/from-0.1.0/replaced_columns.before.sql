-- 0.1.0 did not remember dropped columns. One that `columns` lists by name still returns when it is replaced.
ALTER TABLE outbox._captures ADD dropped_members jsonb;
ALTER TABLE outbox._aggregate_children ADD dropped_members jsonb;
