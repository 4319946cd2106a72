GRANT SELECT ON outbox.status, outbox.streams, outbox.sinks, outbox.dead_letters TO PUBLIC;

-- A view's functions run with its reader's rights, and retention with the outbox owner's. None of these
-- tells a user anything that is not theirs to see.
GRANT EXECUTE ON FUNCTION
    outbox._obstacle, outbox._scheduler_is_starved, outbox._activity, outbox._default_format,
    outbox._matches, outbox._may_hold, outbox._expand_event_type, outbox._full_xid,
    outbox._copied_at, outbox._with_resumption, outbox._masked_options, outbox._sees_every_row, outbox._policy_name
TO PUBLIC;
