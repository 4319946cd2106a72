-- The queries of aggregates and publishers. Each is kept as the body of an SQL function in this schema. So
-- the server follows renames, knows which columns it reads, dumps it, and inlines it where it is called.

-- A schema-only dump has the function of a publisher's query, but not the publisher.
-- DISTINCT keeps pg_write_all_data from changing pg_proc through the view.
CREATE VIEW outbox._stray_queries AS
    SELECT DISTINCT proname FROM pg_proc
    WHERE pronamespace = 'outbox'::regnamespace AND proname LIKE 'query of %'
      AND proname NOT IN (SELECT name FROM outbox._queries);

CREATE FUNCTION outbox._create_query_function(name name, role regrole, parameters regtype[], query text)
RETURNS void LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_create_query_function';

-- Calls to_regclass() or one of its like with the caller's search_path.
CREATE FUNCTION outbox._look_up(role regrole, finder regproc, name text) RETURNS oid
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_look_up';

CREATE FUNCTION outbox._query_function(name name) RETURNS oid
LANGUAGE sql STABLE
RETURN (SELECT oid FROM pg_proc WHERE proname = name AND pronamespace = 'outbox'::regnamespace);

CREATE FUNCTION outbox._query_columns(query name) RETURNS TABLE (name text, type regtype)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT a.name, a.type::regtype
    FROM pg_proc, unnest(proargnames, proallargtypes, proargmodes) a (name, type, mode)
    WHERE oid = outbox._query_function(query) AND a.mode = 't';
END;

-- Under today's names. It reads only what everyone may, so that views can call it.
CREATE FUNCTION outbox._query_text(query name) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT regexp_replace(substring(pg_get_function_sqlbody(oid) FROM $re$^BEGIN ATOMIC\s+(.*);\s+END\Z$re$),
                              '("query of [^"]*"[.])?"([$][0-9]+)"', $re$\2$re$, 'g')
        FROM pg_proc WHERE proname = query AND pronamespace = 'outbox'::regnamespace);

-- It would go with its session, and take the stored code with it.
CREATE FUNCTION outbox._refuse_temporary_objects(catalog regclass, code oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._fail('0A000', format('it uses a temporary %s', used.type), 'Create it in a schema.')
    FROM pg_depend, pg_identify_object(refclassid, refobjid, 0) used
    WHERE classid = catalog AND objid = code AND starts_with(used.schema, 'pg_temp');
END $$;

-- Returns the name of the function.
CREATE FUNCTION outbox._store_query(used_by text, hint text, role regrole, parameters regtype[], query text)
RETURNS name LANGUAGE plpgsql AS $$
DECLARE
    -- The server's own errors about dependencies show this name.
    name name := format('query of %s~%s', left(regexp_replace(used_by COLLATE "C", '[^A-Za-z0-9_.{} -]', '', 'g'), 45),
                        left(gen_random_uuid()::text, 8));
BEGIN
    PERFORM outbox._check_given('query', query);
    PERFORM outbox._drop_query(proname) FROM outbox._stray_queries WHERE left(proname, -8) = left(name, -8);
    BEGIN
        PERFORM outbox._create_query_function(name, role, parameters, query);
        PERFORM outbox._refuse_temporary_objects('pg_proc', outbox._query_function(name));
        EXECUTE format('GRANT EXECUTE ON FUNCTION outbox.%I TO PUBLIC', name);
        PERFORM outbox._run_as(role, format('EXPLAIN SELECT FROM outbox.%I(%s)', name,
            (SELECT string_agg(format('NULL::%s', type), ', ') FROM unnest(parameters) type)));
    EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception OR feature_not_supported
                   OR invalid_schema_name THEN
        PERFORM outbox._fail(SQLSTATE, format('invalid query of %s: %s', used_by, SQLERRM),
            format('Write one SELECT that role %s may run. Its parameters are: %s.', role,
                   (SELECT string_agg(format('$%s %s', place, type), ', ')
                    FROM unnest(parameters) WITH ORDINALITY p (type, place))));
    END;
    INSERT INTO outbox._queries VALUES (name, used_by, hint, role);
    RETURN name;
END $$;

CREATE FUNCTION outbox._drop_query(query name) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM outbox._queries WHERE name = query;
    IF outbox._query_function(query) IS NOT NULL THEN
        EXECUTE format('DROP FUNCTION outbox.%I', query);
    END IF;
END $$;

-- Naming the function, as pg_restore --clean does, takes a superuser. Reaching it by CASCADE is refused.
CREATE FUNCTION outbox._verify_queries() RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    PERFORM outbox._fail('2BP01', format('cannot drop what the query of %s depends on', used_by), hint)
    FROM pg_event_trigger_dropped_objects() JOIN outbox._queries ON name = address_names[2]
    WHERE object_type = 'function' AND schema_name = 'outbox' AND NOT original;
END $$;
