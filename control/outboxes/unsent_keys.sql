-- Notices when a CDC table's key changes. A table without key_columns is keyed by its primary key. If that goes from
-- (id) to (tenant, id), consumers hold rows under keys that no event will name again. A migration may drop one key and
-- add the next in a later command, so the last known key is kept in outbox._followed_keys.

-- After any change to a CDC table or to its registration. A renamed column leaves the key what it was. One that
-- is replaced under its name does not, since nothing shows that it got the same values.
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
    PERFORM outbox._note_unsent(m, 'error',
        CASE WHEN former.names = present.names THEN format('a column of its key %s was replaced', present.names)
             ELSE format('its key was %s, and is now %s', former.names, present.names) END)
    FROM outbox._mirrored m
    WHERE m.relation = entry.relation AND is_cdc AND entry.key_columns IS NULL AND operations && '{update,delete}'
      AND former.numbers <> present.numbers AND outbox._has_rows(entry.relation);
    INSERT INTO outbox._followed_keys SELECT present.*
    ON CONFLICT (relation) DO UPDATE SET names = excluded.names, numbers = excluded.numbers;
END $$;
