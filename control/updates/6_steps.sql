-- The steps of an update, in the order in which scripts/assemble-update calls them.

CREATE FUNCTION pg_temp.begin_update() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    PERFORM pg_temp.take_locks();
    DROP VIEW needed_locks; -- a migration may change what it reads
    PERFORM pg_temp.note_choices();
    PERFORM pg_temp.reset_privileges();
    PERFORM pg_temp.strip_members();
END $$;

CREATE FUNCTION pg_temp.migrate_before(script text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    EXECUTE script;
END $$;

CREATE FUNCTION pg_temp.define(script text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    statement text;
BEGIN
    -- Not before now: migrations may have renamed, added and dropped objects.
    IF NOT EXISTS (TABLE former) THEN
        INSERT INTO former SELECT catalog, object, kind, name FROM members;
    END IF;
    FOREACH statement IN ARRAY pg_temp.split_script(script) LOOP
        PERFORM pg_temp.define_one(regexp_replace(statement, '^(?:\s|--[^\n]*\n|/\*(?:[^*]|\*+[^*/])*\*+/)+', ''));
    END LOOP;
END $$;

CREATE FUNCTION pg_temp.end_definitions() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    PERFORM pg_temp.rebind_dependents();
    PERFORM pg_temp.drop_leftovers();
    PERFORM pg_temp.restore_choices();
END $$;

-- As an ordinary session would run it, since it may change users' objects.
CREATE FUNCTION pg_temp.migrate_after(script text) RETURNS void
LANGUAGE sql SECURITY DEFINER
RETURN pg_temp.run_outside_script(quote_ident(current_user)::regrole, script);

CREATE FUNCTION pg_temp.end_update() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    tool record;
    statements text[] := ARRAY(SELECT statement FROM postponed ORDER BY place);
    statement text;
BEGIN
    FOR tool IN
        SELECT type, identity FROM extension_objects, pg_identify_object(catalog, object, 0)
        WHERE type IN ('function', 'view', 'table') AND schema = pg_my_temp_schema()::regnamespace::text
        ORDER BY type -- functions first, while the types of their arguments exist
    LOOP
        EXECUTE format('DROP %s IF EXISTS %s CASCADE', tool.type, tool.identity);
    END LOOP;
    FOREACH statement IN ARRAY statements LOOP
        EXECUTE statement;
    END LOOP;
    PERFORM outbox._announce_change();
END $$;

-- Whichever superuser updates the extension, its new objects belong to its owner.
DO $$
DECLARE
    step regprocedure;
BEGIN
    FOR step IN
        SELECT oid FROM extension_objects JOIN pg_proc p ON (catalog, object) = (p.tableoid, p.oid)
        WHERE pronamespace = pg_my_temp_schema() AND prosecdef
    LOOP
        EXECUTE format('ALTER FUNCTION %s OWNER TO %s', step,
                       (SELECT extowner::regrole FROM pg_extension WHERE extname = 'pg_outbox'));
        EXECUTE format('ALTER FUNCTION %s SET jit = off SET quote_all_identifiers = off '
                       'SET standard_conforming_strings = on', step);
    END LOOP;
END $$;
