-- A plain INSERT into an outbox takes its `seq` from here.
GRANT USAGE ON SEQUENCE outbox._seq TO PUBLIC;

-- Whatever ALTER DEFAULT PRIVILEGES says, these run with a writer's or an owner's rights.
GRANT EXECUTE ON FUNCTION outbox.uuid_v7, outbox.check_event, outbox.capture_change, outbox.keep_deleted_row,
    outbox.is_granted
TO PUBLIC;
GRANT USAGE ON TYPE outbox.message TO PUBLIC;

-- Views call it with their reader's rights.
GRANT EXECUTE ON FUNCTION outbox._query_text TO PUBLIC;
