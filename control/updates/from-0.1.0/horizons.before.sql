-- 0.1.0 did not record whether a table was delivered when it left its stream, so each is taken to need the slot.
ALTER TABLE outbox._horizons ADD needs_slot boolean NOT NULL DEFAULT true;
