-- A CDC table without key_columns follows its primary key. When that becomes another, consumers have the rows under
-- keys that no event names any more. A migration drops one key and adds the next later, so the last one is kept here.

-- After any change to a CDC table or to its registration. A column that is renamed, or replaced under its name,
-- leaves the key what it was.
CREATE FUNCTION outbox._follow_key(entry outbox._outboxes) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    former outbox._followed_keys := (SELECT k FROM outbox._followed_keys k WHERE relation = entry.relation);
    present outbox._followed_keys;
BEGIN
    present.relation := entry.relation;
    present.names := coalesce(entry.key_columns, outbox._natural_key(entry.relation));
    present.numbers := ARRAY(SELECT attnum FROM unnest(present.names) WITH ORDINALITY k (name, place)
                             JOIN pg_attribute ON (attrelid, attname) = (entry.relation, name) ORDER BY place);
    IF present.names IS NULL OR present IS NOT DISTINCT FROM former THEN
        RETURN;
    END IF;
    PERFORM outbox._note_unsent(m, 'error', format('its key was %s, and is now %s', former.names, present.names))
    FROM outbox._mirrored m
    WHERE m.relation = entry.relation AND is_cdc AND entry.key_columns IS NULL AND operations && '{update,delete}'
      AND former.names <> present.names AND former.numbers <> present.numbers AND outbox._has_rows(entry.relation);
    INSERT INTO outbox._followed_keys SELECT present.*
    ON CONFLICT (relation) DO UPDATE SET names = excluded.names, numbers = excluded.numbers;
END $$;
