-- A subscriber of all tables is like a restored dump: it takes the configuration, and no progress. The
-- publisher's transaction ids would mean other rows there, and its streams would run twice.

CREATE FUNCTION outbox._ignore_replicated() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_ignore_replicated';

DO $$
DECLARE
    relation regclass;
BEGIN
    FOR relation IN
        SELECT c.oid FROM pg_extension e
        JOIN pg_depend ON (refclassid, refobjid, deptype) = (e.tableoid, e.oid, 'e')
        JOIN pg_class c ON (classid, objid) = (c.tableoid, c.oid)
        WHERE extname = 'pg_outbox' AND relnamespace = 'outbox'::regnamespace AND relkind = 'r'
          AND c.oid <> ALL (extconfig)
    LOOP
        EXECUTE format('CREATE TRIGGER ignore_replicated BEFORE INSERT OR UPDATE OR DELETE ON %s FOR EACH ROW '
                       'WHEN (pg_trigger_depth() = 0) EXECUTE FUNCTION outbox._ignore_replicated()', relation);
        EXECUTE format('ALTER TABLE %s ENABLE REPLICA TRIGGER ignore_replicated', relation);
    END LOOP;
END $$;

-- Progress goes with its stream or job by a foreign key, which replica mode would turn off.
ALTER FUNCTION outbox._give_state SET session_replication_role = origin;
ALTER FUNCTION outbox._drop_stream SET session_replication_role = origin;
ALTER FUNCTION outbox._remove_publisher SET session_replication_role = origin;
ALTER FUNCTION outbox._remove_backfill SET session_replication_role = origin;
