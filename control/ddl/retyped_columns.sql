-- The server refuses to change the type of a column that a trigger's WHEN clause or a function's body uses, which
-- is where predicates and queries are kept. So they are taken out before such a command, and parsed again after it.
-- The command is refused if one of them no longer fits, or if the type changes its category, as from a number to a
-- string: their text has the old type's implicit casts spelled out, which would then parse and fail a write.
-- It is also refused for a query of another role, since parsing again could pick a cast or function of the table's owner.

-- The predicates and queries that use a column of a table or of its partitions.
CREATE FUNCTION outbox._code_using(changed regclass, name name) RETURNS SETOF outbox._stored_code
LANGUAGE sql STABLE ROWS 1 AS $$
    SELECT * FROM outbox._stored_code
    WHERE (classid, objid) IN (
        SELECT classid, objid FROM pg_attribute
        JOIN pg_depend ON refclassid = 'pg_class'::regclass AND refobjid = attrelid AND refobjsubid = attnum
        WHERE attrelid = ANY (ARRAY(SELECT * FROM outbox._self_and_descendants(changed))) AND attname = name)
$$;

-- For each column of a command, before any code is taken out.
CREATE FUNCTION outbox._check_retyping(changed regclass, name name, new_type regtype, actor oid) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    PERFORM outbox._fail('2BP01', format('column "%s" of table %s is used by %s', $2, changed, what), code.hint)
    FROM outbox._code_using(changed, $2) code
    LEFT JOIN outbox._queries q ON classid = 'pg_proc'::regclass AND outbox._query_function(q.name) = objid
    WHERE NOT pg_has_role(actor, coalesce(code.role, q.role)::oid, 'USAGE')
       OR (SELECT count(DISTINCT typcategory) FROM pg_type WHERE oid IN (outbox._base_type(changed, $2), new_type)) > 1;
END $$;

-- Returns the call that puts it back.
CREATE FUNCTION outbox._take_out_predicate(holder oid) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    t pg_trigger := (SELECT t FROM pg_trigger t WHERE oid = holder);
    predicate text := outbox._predicate_text(t.tgrelid, t.tgname);
BEGIN
    PERFORM outbox._store_predicate(t.tgrelid, t.tgname, 'true', false);
    RETURN format('_store_predicate(%L, %L, %L, false)', t.tgrelid, t.tgname, predicate);
END $$;

CREATE FUNCTION outbox._take_out_query(function oid) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    q outbox._queries := (SELECT q FROM outbox._queries q JOIN pg_proc ON proname = name WHERE oid = function);
    call text := format('_put_back_query(%L, %L)', q, outbox._query_text(q.name));
BEGIN
    PERFORM outbox._drop_query(q.name);
    RETURN call;
END $$;

CREATE FUNCTION outbox._put_back_query(former outbox._queries, source text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    capture outbox._captures := (SELECT c FROM outbox._captures c WHERE query = former.name);
BEGIN
    IF capture.aggregate THEN
        capture.query := outbox._aggregate_query(capture, source);
        PERFORM outbox._save_capture(capture);
    END IF;
    UPDATE outbox._publishers p SET stored_query = outbox._store_publisher_query(p, source)
    WHERE stored_query = former.name;
    UPDATE outbox._backfills
    SET stored_condition = outbox._store_query(former.used_by, former.hint, outbox._owner(relation), '{}', source)
    WHERE stored_condition = former.name;
END $$;

CREATE FUNCTION outbox._put_back(call text, refusal text, hint text) RETURNS void
LANGUAGE plpgsql SET array_nulls = on SET transform_null_equals = off AS $$
BEGIN
    EXECUTE 'SELECT outbox.' || call;
EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception OR feature_not_supported THEN
    PERFORM outbox._fail('2BP01', format('%s, which does not fit the new type: %s', refusal, SQLERRM), hint);
END $$;

-- Returns the calls for the end of the command. The settings make sure that constants survive as text.
CREATE FUNCTION outbox._take_out_code(changed regclass, name name, actor oid) RETURNS SETOF text
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off SET extra_float_digits = 1
SET DateStyle = ISO SET quote_all_identifiers = off AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM outbox._code_using(changed, name))
       OR NOT pg_has_role(actor, outbox._owner(changed)::oid, 'USAGE') THEN
        RETURN;
    END IF;
    -- An aggregate's writers run its query when they commit, so they finish first.
    PERFORM outbox._settle_aggregate(c) FROM outbox._captures c
    WHERE outbox._query_function(query) IN (SELECT objid FROM outbox._code_using(changed, name));
    PERFORM outbox._lock_table(changed, 'AccessExclusiveLock');
    RETURN QUERY
        SELECT format('_put_back(%L, %L, %L)',
                      CASE classid WHEN 'pg_trigger'::regclass THEN outbox._take_out_predicate(objid)
                                   ELSE outbox._take_out_query(objid) END,
                      format('column "%s" of table %s is used by %s', name, changed, what), hint)
        FROM unnest(ARRAY(SELECT c FROM outbox._code_using(changed, name) c ORDER BY what));
END $$;
