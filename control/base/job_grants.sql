GRANT SELECT ON outbox.publishers, outbox.publisher_runs, outbox.backfills TO PUBLIC;

-- These views' functions run with their reader's rights, and a window's with the publisher's owner's.
GRANT EXECUTE ON FUNCTION
    outbox._this_database, outbox._job_obstacle, outbox._failure_text, outbox._estimated_rows, outbox._key_text,
    outbox._uuid_v5
TO PUBLIC;
