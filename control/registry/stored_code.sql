-- The predicates, transforms and queries that run long after they were registered, and the privileges that they need.

-- Each predicate, transform and query: who runs it, and where the catalogs keep it. That of a publisher or a
-- backfill has no role here: it cannot fail a write, so it keeps nobody from revoking.
CREATE VIEW outbox._stored_code (what, hint, role, classid, objid, tree, captured) AS
    SELECT format('the %s of %s', kind, outbox._capture_name(c)), outbox._alter_hint(c, kind),
           outbox._owner(c.relation), 'pg_trigger'::regclass, t.oid, t.tgqual, c.relation
    FROM outbox._captures c CROSS JOIN unnest(c.predicates) kind
    JOIN pg_trigger t ON tgrelid = c.relation AND tgname = c.trigger_name || ':' || kind
    UNION ALL
    SELECT 'the query of ' || q.used_by, q.hint, outbox._owner(c.relation), 'pg_proc'::regclass, p.oid, p.prosqlbody,
           c.relation
    FROM outbox._queries q
    -- OFFSET keeps the planner from starting at all of this schema's functions.
    CROSS JOIN LATERAL (SELECT oid, prosqlbody FROM pg_proc
                        WHERE proname = q.name AND pronamespace = 'outbox'::regnamespace OFFSET 0) p
    LEFT JOIN outbox._captures c ON c.query = q.name;

-- `gap` tells them apart, whatever is renamed. `of_table` narrows the search to the captures of one table. It does so
-- as a range, so that one cached plan can use the index both with it and without.
CREATE FUNCTION outbox._missing_privileges(of_table regclass DEFAULT NULL)
RETURNS TABLE (what text, hint text, role regrole, privilege text, gap text)
LANGUAGE sql STABLE AS $$
    WITH code AS MATERIALIZED (
        SELECT * FROM outbox._stored_code
        WHERE role IS NOT NULL AND captured BETWEEN coalesce(of_table::oid, 0) AND coalesce(of_table::oid, '4294967295'))
    SELECT what, hint, role, format('EXECUTE ON FUNCTION %s', called::regprocedure), concat_ws('/', objid, called)
    FROM code s,
         LATERAL (SELECT outbox._called_functions(tree)
                  UNION SELECT refobjid FROM pg_depend d
                  WHERE (d.classid, d.objid, refclassid) = (s.classid, s.objid, 'pg_proc'::regclass)) f (called)
    WHERE NOT has_function_privilege(role::oid, called, 'EXECUTE')
    UNION ALL
    SELECT what, hint, role, format('SELECT ON %s', refobjid::regclass), concat_ws('/', objid, refobjid, refobjsubid)
    FROM code s JOIN pg_depend d USING (classid, objid) JOIN pg_class c ON c.oid = refobjid
    WHERE s.classid = 'pg_proc'::regclass AND refclassid = 'pg_class'::regclass AND relkind IN ('r', 'p', 'v', 'm', 'f')
      AND NOT CASE refobjsubid WHEN 0 THEN has_any_column_privilege(role::oid, refobjid, 'SELECT')
                               ELSE has_column_privilege(role::oid, refobjid, refobjsubid::int2, 'SELECT') END
    UNION ALL
    SELECT outbox._capture_name(a), 'Each of its tables is read as its owner.', relowner::regrole, missing,
           concat_ws('/', a.outbox::oid, oid, left(missing, 5))
    FROM outbox._captures a CROSS JOIN outbox._captured_tables(a) member JOIN pg_class ON oid = member,
         LATERAL (VALUES (format('SELECT ON %s', member), has_table_privilege(relowner, member::oid, 'SELECT')),
                         (format('USAGE ON SCHEMA %s', relnamespace::regnamespace),
                          has_schema_privilege(relowner, relnamespace, 'USAGE'))) privileges (missing, granted)
    WHERE a.aggregate AND a.relation BETWEEN coalesce(of_table::oid, 0) AND coalesce(of_table::oid, '4294967295')
      AND NOT granted
$$;

CREATE FUNCTION outbox._needs_privileges() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM outbox._captures WHERE aggregate OR predicates <> '{}');
END $$;

-- What is missing before a command is not its fault. Otherwise one broken capture would stop everyone's DDL.
CREATE FUNCTION outbox._privilege_gaps(of_table regclass DEFAULT NULL) RETURNS text[]
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
BEGIN
    IF NOT outbox._needs_privileges() THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT gap FROM outbox._missing_privileges(of_table));
END $$;

CREATE FUNCTION outbox._check_privileges(known_gaps text[], of_table regclass DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
BEGIN
    IF outbox._needs_privileges() THEN
        PERFORM outbox._fail('42501', format('role %s could not run %s', role, what),
                             format('It needs: GRANT %s TO %s; %s', privilege, role, hint))
        FROM outbox._missing_privileges(of_table) WHERE role IN (SELECT oid FROM pg_roles) AND gap <> ALL (known_gaps);
    END IF;
END $$;
