-- outbox.max_retained_wal. A stream that holds back more gives up its slot, if its rows can stand in for it:
--
--   1. The scheduler sets `gives_up_slot`, which ends the relay.
--   2. Once the slot is free, it marks it as lost and drops it.
--   3. The next relay catches up without a slot, so that a sink that is still down holds back no WAL.
--   4. That done, it clears the flag, makes a slot and catches up on the rest, as after any loss of a slot.

-- NULL if the stream may give up its slot.
CREATE FUNCTION outbox._reason_to_keep_slot(state outbox._stream_states) RETURNS text
LANGUAGE sql STABLE
RETURN coalesce(outbox._need_of_wal(state),
                CASE WHEN coalesce((state).settled_to, '0/0') < (state).keeps_slot_to
                     THEN 'its backlog is from before the update, when deleted rows were not kept' END);

-- Takes step 1 or 2 for a slot that is over the limit, and says whether to drop it.
CREATE FUNCTION outbox._give_up_slot(slot text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    state outbox._stream_states := (SELECT t FROM outbox._stream_states t WHERE slot_name = slot);
    can_recover boolean := state.gap IS NULL AND outbox._reason_to_keep_slot(state) IS NULL;
BEGIN
    IF state.stream IS NULL OR EXISTS (SELECT FROM outbox._takeovers WHERE stream = state.stream) THEN
        RETURN false;
    ELSIF NOT state.slot_is_ready THEN
        -- A crash came between the commit and the drop, or a cluster manager has made the slot again.
        RETURN true;
    ELSIF state.gives_up_slot <> can_recover THEN
        UPDATE outbox._stream_states SET gives_up_slot = can_recover WHERE slot_name = slot;
        PERFORM outbox._announce_change();
        RETURN false;
    ELSIF NOT can_recover OR EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = slot AND active) THEN
        RETURN false;
    END IF;

    -- No table may join or leave between the check and the commit.
    LOCK TABLE outbox._configuration IN SHARE MODE;
    SELECT * INTO state FROM outbox._stream_states WHERE slot_name = slot FOR NO KEY UPDATE;
    PERFORM outbox._lock_outboxes(ARRAY(SELECT outbox FROM outbox._stream_outboxes WHERE stream = state.stream));
    IF state.stream IS NULL OR outbox._reason_to_keep_slot(state) IS NOT NULL THEN
        RETURN false;
    END IF;
    PERFORM outbox._go_without_slot(state.stream);
    UPDATE outbox._stream_states SET timeline = outbox._timeline() WHERE slot_name = slot;
    RETURN true;
END $$;
