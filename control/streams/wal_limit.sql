-- outbox.max_retained_wal. A stream that holds back more gives up its slot, if its rows can stand in for it:
--
--   1. The scheduler sets `gives_up_slot`, which ends the relay.
--   2. Once the slot is free, it plans the recovery and drops the slot.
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
    PERFORM FROM outbox._horizons WHERE stream = state.stream FOR UPDATE;
    IF state.stream IS NULL OR outbox._reason_to_keep_slot(state) IS NOT NULL THEN
        RETURN false;
    END IF;
    PERFORM outbox._plan_recovery(state.stream);
    UPDATE outbox._stream_states SET timeline = outbox._timeline() WHERE slot_name = slot;
    -- No slot will give these a boundary, so the relay takes one.
    UPDATE outbox._horizons SET needs_joined_at = true WHERE stream = state.stream AND NOT must_repeat;
    RETURN true;
END $$;

-- Whether step 3 is due. The relay then counts as having read the WAL up to `now`.
CREATE FUNCTION outbox._start_without_slot(slot text, now pg_lsn) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    state outbox._stream_states := (SELECT t FROM outbox._stream_states t WHERE slot_name = slot);
BEGIN
    IF state.slot_is_ready OR state.gives_up_slot IS NOT TRUE THEN
        RETURN false;
    END IF;
    -- A replay that waits for the backlog must also wait for step 4, which sends the end of it.
    UPDATE outbox._replays SET due_at = now + 1 WHERE stream = state.stream AND due_at > state.settled_to;
    RETURN true;
END $$;

CREATE FUNCTION outbox._finish_without_slot(slot text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._stream_states SET gives_up_slot = false WHERE slot_name = slot;
    -- A long transaction holds the horizon back. By that alone, step 4 would repeat all that was sent since it began.
    UPDATE outbox._horizons SET started_at = joined_at
    WHERE stream = outbox._stream_of(slot) AND status = 'covered' AND NOT pending AND NOT must_repeat
      AND joined_at IS NOT NULL AND outbox IN (SELECT relation FROM outbox._outboxes WHERE append_only);
END $$;
