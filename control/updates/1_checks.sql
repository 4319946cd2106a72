-- An update applies the current definitions over whatever an earlier version has made. The numbered files
-- of this folder are the tools for that, and 6_steps.sql has the order in which they are used. They are
-- temporary objects, and all are dropped at the end.

SET LOCAL search_path = pg_catalog, pg_temp;

-- No event trigger sees the steps of the update: the extension's own would run a mix of two versions, and a
-- user's might call into it. Those still fire for ALTER EXTENSION itself, and other sessions notice nothing.
DO $$
DECLARE
    found_trigger record;
    enabling text[] := '{}';
BEGIN
    FOR found_trigger IN
        SELECT evtname, evtenabled, e.oid IS NOT NULL AS is_ours
        FROM pg_event_trigger t
        LEFT JOIN pg_depend ON (classid, objid, deptype) = (t.tableoid, t.oid, 'e')
        LEFT JOIN pg_extension e ON e.oid = refobjid AND extname = 'pg_outbox'
    LOOP
        IF found_trigger.is_ours THEN
            EXECUTE format('DROP EVENT TRIGGER %I', found_trigger.evtname);
        ELSIF found_trigger.evtenabled <> 'D' THEN
            EXECUTE format('ALTER EVENT TRIGGER %I DISABLE', found_trigger.evtname);
            enabling := enabling || format('ALTER EVENT TRIGGER %I ENABLE %s', found_trigger.evtname,
                CASE found_trigger.evtenabled WHEN 'A' THEN 'ALWAYS' WHEN 'R' THEN 'REPLICA' END);
        END IF;
    END LOOP;

    -- What is run last of all.
    CREATE TEMP TABLE postponed (place int GENERATED ALWAYS AS IDENTITY, statement text);
    INSERT INTO postponed (statement) SELECT unnest(enabling);
END $$;

CREATE FUNCTION pg_temp.library_version() RETURNS text
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_library_version';

DO $$
DECLARE
    extension pg_extension := (SELECT e FROM pg_extension e WHERE extname = 'pg_outbox');
BEGIN
    IF pg_temp.library_version() <> extension.extversion THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('cannot update pg_outbox to version %s while version %s of its library is loaded',
                             extension.extversion, pg_temp.library_version()),
            HINT = 'Restart the server, and then run ALTER EXTENSION pg_outbox UPDATE.';
    ELSIF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
        -- It would miss what commits while it waits for its locks.
        RAISE feature_not_supported USING
            MESSAGE = format('cannot update pg_outbox at isolation level %s', current_setting('transaction_isolation')),
            HINT = 'Run BEGIN ISOLATION LEVEL READ COMMITTED; ALTER EXTENSION pg_outbox UPDATE; COMMIT;';
    ELSIF NOT (SELECT rolsuper FROM pg_roles WHERE oid = extension.extowner) THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('role %s owns pg_outbox, and is not a superuser', extension.extowner::regrole),
            HINT = 'Make it one again, or give what it owns to one with REASSIGN OWNED.';
    END IF;
END $$;

CREATE FUNCTION pg_temp.split_script(script text) RETURNS text[]
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_split_script';

-- What it creates does not join the extension, and what it grants is dumped.
CREATE FUNCTION pg_temp.run_outside_script(role oid, statements text) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_run_outside_script';

CREATE TEMP VIEW extension_objects AS
    SELECT classid::regclass AS catalog, objid AS object
    FROM pg_depend JOIN pg_extension e ON (refclassid, refobjid) = (e.tableoid, e.oid)
    WHERE extname = 'pg_outbox' AND deptype = 'e';

-- The extension's schema, routines, relations and types. `kind` and `identity` are as DROP takes them.
CREATE TEMP VIEW members AS
    SELECT catalog, object, 'SCHEMA' AS kind, nspname AS name, quote_ident(nspname) AS identity
    FROM extension_objects JOIN pg_namespace n ON (catalog, object) = (n.tableoid, n.oid)
    WHERE nspname = 'outbox'
    UNION ALL
    SELECT catalog, object, 'ROUTINE', proname, object::regprocedure::text
    FROM extension_objects JOIN pg_proc p ON (catalog, object) = (p.tableoid, p.oid)
    WHERE pronamespace = 'outbox'::regnamespace
    UNION ALL
    SELECT catalog, object, CASE relkind WHEN 'v' THEN 'VIEW' WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END, relname,
           object::regclass::text
    FROM extension_objects JOIN pg_class c ON (catalog, object) = (c.tableoid, c.oid)
    WHERE relnamespace = 'outbox'::regnamespace AND relkind <> 'c'
    UNION ALL
    SELECT catalog, object, 'TYPE', typname, object::regtype::text
    FROM extension_objects JOIN pg_type t ON (catalog, object) = (t.tableoid, t.oid)
    WHERE typnamespace = 'outbox'::regnamespace AND typarray <> 0
      AND NOT EXISTS (SELECT FROM pg_class WHERE oid = typrelid AND relkind <> 'c');
