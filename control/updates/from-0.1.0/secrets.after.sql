-- 0.1.0 kept secrets that were given as text in outbox._sinks. That table's trigger moves them on an update.
DO $$
DECLARE
    moved text;
BEGIN
    WITH sinks AS (UPDATE outbox._sinks SET options = options WHERE options <> public_options RETURNING name)
    SELECT string_agg(name, ', ' ORDER BY name) INTO moved FROM sinks;
    IF moved IS NOT NULL THEN
        ANALYZE outbox._sinks; -- its statistics quote them
        RAISE WARNING 'rotate the secrets of these sinks: %', moved USING
            DETAIL = 'They were in a table until now, so dumps and logical consumers of all tables may have them.',
            HINT = 'Give the new ones with outbox.alter_sink(). Dumps no longer hold them.';
    END IF;
END $$;
