-- A subscriber of all tables is like a restored dump: it takes the configuration, and no progress. The
-- publisher's transaction ids would mean other rows there, and its streams would run twice.

CREATE FUNCTION outbox._ignore_replicated() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_ignore_replicated';

DO $$
DECLARE
    relation regclass;
    cascade name;
BEGIN
    FOR relation IN
        SELECT c.oid FROM pg_class c, pg_extension e
        WHERE relnamespace = 'outbox'::regnamespace AND relkind = 'r' AND extname = 'pg_outbox'
          AND c.oid <> ALL (extconfig)
    LOOP
        EXECUTE format('CREATE TRIGGER ignore_replicated BEFORE INSERT OR UPDATE OR DELETE ON %s FOR EACH ROW '
                       'WHEN (pg_trigger_depth() = 0) EXECUTE FUNCTION outbox._ignore_replicated()', relation);
        EXECUTE format('ALTER TABLE %s ENABLE REPLICA TRIGGER ignore_replicated', relation);
    END LOOP;

    -- Progress goes with its stream or job, also under session_replication_role = replica.
    FOR relation, cascade IN
        SELECT tgrelid, tgname FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
        WHERE relnamespace = 'outbox'::regnamespace AND tgfoid = '"RI_FKey_cascade_del"'::regproc
    LOOP
        EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER %I', relation, cascade);
    END LOOP;
END $$;
