-- Deals with the earlier version's objects: strips them before the migrations run, and at the end drops those that the
-- current version no longer has.

-- Removes the triggers, comments and dump registrations of the extension's objects, which the definitions will give
-- again. It also replaces the bodies of views and SQL functions that read the extension's tables by empty ones. A
-- migration can then change any column, while users' views over ours stay as they are.
CREATE FUNCTION pg_temp.strip_members() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        WITH objects AS MATERIALIZED (TABLE members),
        tied AS (
            SELECT classid, objid FROM pg_depend JOIN objects ON (refclassid, refobjid) = (catalog, object)
            WHERE kind = 'TABLE')
        SELECT format('DROP TRIGGER %I ON %s', tgname, identity)
        FROM objects JOIN pg_trigger ON tgrelid = object AND kind IN ('TABLE', 'VIEW')
        WHERE tgfoid IN (SELECT object FROM objects WHERE kind = 'ROUTINE')
        UNION ALL
        SELECT format('COMMENT ON %s %s IS NULL', kind, identity)
        FROM objects JOIN pg_description ON (classoid, objoid, objsubid) = (catalog, object, 0)
        UNION ALL
        -- The only way to undo pg_extension_config_dump().
        SELECT format('ALTER EXTENSION pg_outbox DROP %1$s %2$s; ALTER EXTENSION pg_outbox ADD %1$s %2$s',
                      kind, identity)
        FROM objects JOIN pg_extension ON extname = 'pg_outbox' AND object = ANY (extconfig)
        WHERE kind IN ('TABLE', 'SEQUENCE')
        UNION ALL
        SELECT format('CREATE OR REPLACE VIEW %s AS SELECT %s', identity, (
                   SELECT string_agg(format('NULL::%s %s AS %I', format_type(atttypid, atttypmod),
                                            'COLLATE ' || nullif(attcollation, 0)::regcollation, attname),
                                     ', ' ORDER BY attnum)
                   FROM pg_attribute WHERE attrelid = object AND attnum > 0))
        FROM objects JOIN pg_rewrite r ON ev_class = object AND kind = 'VIEW' AND rulename = '_RETURN'
        WHERE (r.tableoid, r.oid) IN (TABLE tied)
        UNION ALL
        SELECT replace(pg_get_functiondef(object), pg_get_function_sqlbody(object), 'AS ''''')
        FROM objects JOIN pg_proc p ON (catalog, object) = (p.tableoid, p.oid)
        WHERE prosqlbody IS NOT NULL AND (catalog, object) IN (TABLE tied)
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

CREATE TEMP VIEW leftovers AS
    SELECT * FROM former WHERE kind IN ('ROUTINE', 'VIEW', 'TYPE') AND NOT is_kept;

CREATE FUNCTION pg_temp.with_former_names(words text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    leftover record;
BEGIN
    FOR leftover IN TABLE leftovers LOOP
        words := regexp_replace(words, pg_temp.retired_name(leftover.object) || '\M', leftover.name, 'g');
    END LOOP;
    RETURN words;
END $$;

CREATE FUNCTION pg_temp.result_columns(routine oid) RETURNS text
LANGUAGE sql
RETURN (SELECT coalesce(string_agg(quote_ident(name) || ',', '' ORDER BY number), '')
        FROM pg_proc,
             LATERAL (SELECT name, number FROM unnest(proargnames, proargmodes) WITH ORDINALITY a (name, mode, number)
                      WHERE mode IN ('o', 'b', 't')
                      UNION ALL
                      SELECT attname, attnum FROM pg_type t JOIN pg_attribute ON attrelid = typrelid
                      WHERE t.oid = prorettype AND attnum > 0 AND NOT attisdropped) columns
        WHERE oid = routine);

-- Defines superusers' views and SQL functions again from their own text, so that they use the successors of retired
-- objects. One that no longer fits is left as it is, and then keeps its retired object from being dropped. So is one
-- that another role may have written, such as a stored query: parsing it could run that role's code, in a domain's check.
CREATE FUNCTION pg_temp.rebind_dependents() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        WITH dependents AS (
            SELECT classid, objid FROM leftovers l JOIN pg_depend ON (refclassid, refobjid) = (catalog, object)
            GROUP BY classid, objid
            -- A call in FROM is written with a list of aliases, which would give moved columns each other's names.
            HAVING bool_and(kind <> 'ROUTINE' OR NOT EXISTS (
                SELECT FROM pg_proc p
                WHERE proname = l.name AND pronamespace = 'outbox'::regnamespace
                  AND NOT starts_with(pg_temp.result_columns(p.oid), pg_temp.result_columns(l.object)))))
        SELECT format('CREATE OR REPLACE VIEW %s %s AS %s', c.oid::regclass,
                      'WITH (' || array_to_string(reloptions, ', ') || ')', pg_get_viewdef(c.oid))
        FROM dependents JOIN pg_rewrite r ON (classid, objid) = (r.tableoid, r.oid)
        JOIN pg_class c ON c.oid = ev_class AND relkind = 'v'
        WHERE c.oid NOT IN (SELECT object FROM leftovers WHERE kind = 'VIEW')
          AND relowner IN (SELECT oid FROM pg_roles WHERE rolsuper)
        UNION ALL
        SELECT pg_get_functiondef(p.oid)
        FROM dependents JOIN pg_proc p ON (classid, objid) = (p.tableoid, p.oid)
        WHERE prokind <> 'a' AND p.oid NOT IN (SELECT object FROM leftovers WHERE kind = 'ROUTINE')
          AND proowner IN (SELECT oid FROM pg_roles WHERE rolsuper) AND pronamespace <> 'outbox'::regnamespace
          -- With other argument types, it would be another function.
          AND pg_get_function_identity_arguments(p.oid) !~ '\m_retired_\d'
    LOOP
        BEGIN
            PERFORM pg_temp.run_outside_script(quote_ident(current_user)::regrole,
                                               pg_temp.with_former_names(statement));
        EXCEPTION WHEN syntax_error_or_access_rule_violation THEN
            NULL;
        END;
    END LOOP;
END $$;

-- Drops the retired objects. They depend on each other, so it tries them all in rounds until none goes. CASCADE would
-- take users' objects along.
CREATE FUNCTION pg_temp.drop_leftovers() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    leftover record;
    has_dropped boolean := true;
    obstacles text[];
    detail text;
BEGIN
    WHILE has_dropped LOOP
        has_dropped := false;
        obstacles := '{}';
        FOR leftover IN SELECT m.kind, identity FROM leftovers JOIN members m USING (catalog, object) LOOP
            BEGIN
                EXECUTE format('DROP %s %s', leftover.kind, leftover.identity);
                has_dropped := true;
            EXCEPTION WHEN dependent_objects_still_exist THEN
                GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
                obstacles := obstacles || string_to_array(detail, E'\n');
            END;
        END LOOP;
    END LOOP;
    IF obstacles <> '{}' THEN
        RAISE dependent_objects_still_exist USING
            MESSAGE = 'cannot update pg_outbox because other objects depend on what the update changes or removes',
            DETAIL = pg_temp.with_former_names((SELECT string_agg(DISTINCT line, E'\n') FROM unnest(obstacles) line)),
            HINT = 'Drop those that are yours, update, and create them again.';
    END IF;
END $$;
