-- Each outbox gets the trigger that keeps its deleted rows until they are delivered.
SELECT outbox._keep_deleted_rows(o) FROM outbox._outboxes o ORDER BY relation;
