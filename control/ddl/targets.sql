-- Whether a command concerns the extension. The event triggers ask this first, for everyone's DDL, so each answer
-- takes a few index look-ups for each of the command's own objects, however many outboxes there are. The planner
-- settings keep it so whatever the statistics say.
--
-- A needless yes costs only time, and a wrong no skips every check. So whatever a check looks for must be listed here.
-- These functions are called with the latest snapshot.

-- Whether one of these very tables is an outbox or a part of one, or is captured.
CREATE FUNCTION outbox._is_configured(tables oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM outbox._members WHERE member = ANY (tables))
        OR EXISTS (SELECT FROM outbox._outboxes WHERE relation = ANY (tables))
        OR EXISTS (SELECT FROM outbox._outboxes WHERE source = ANY (tables))
        OR EXISTS (SELECT FROM outbox._captures WHERE relation = ANY (tables))
        OR EXISTS (SELECT FROM outbox._aggregate_children WHERE child = ANY (tables))
        OR EXISTS (SELECT FROM outbox._publishers p WHERE p.outbox = ANY (tables))
        -- A restore gives a table these three before the configuration has it.
        OR EXISTS (SELECT FROM pg_seclabel
                   WHERE objoid = ANY (tables) AND classoid = 'pg_class'::regclass AND provider = 'pg_outbox')
        OR EXISTS (SELECT FROM pg_trigger
                   WHERE tgrelid = ANY (tables) AND starts_with(tgname::text, outbox._trigger_prefix()))
        OR EXISTS (SELECT FROM unnest(tables) named,
                               LATERAL (SELECT conname FROM pg_constraint WHERE conrelid = named OFFSET 0) k
                   WHERE conname = 'outbox_event_check');
END $$;

-- Whether a stored query reads one of these tables, perhaps through views. Such a query is a function in this schema.
CREATE FUNCTION outbox._is_queried(tables oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
BEGIN
    RETURN EXISTS (
        WITH RECURSIVE readers (relation) AS (
            SELECT unnest(tables)
            UNION
            SELECT (SELECT ev_class FROM pg_rewrite WHERE oid = objid)
            FROM readers, outbox._dependents('pg_class', relation) WHERE classid = 'pg_rewrite'::regclass)
        SELECT FROM readers, outbox._dependents('pg_class', relation)
        WHERE CASE WHEN classid = 'pg_proc'::regclass
                   THEN (SELECT pronamespace FROM pg_proc WHERE oid = objid) = 'outbox'::regnamespace END);
END $$;

CREATE FUNCTION outbox._uses_table(tables oid[]) RETURNS boolean
LANGUAGE sql STABLE
RETURN outbox._is_configured(tables) OR outbox._is_queried(tables);

-- Whether a predicate, a transform or a stored query may call one of these functions. pg_depend has nothing on a
-- built-in function, and has an operator in place of the function behind it.
CREATE FUNCTION outbox._uses_function(functions oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
DECLARE
    first_user_oid CONSTANT oid := 16384; -- the server's FirstNormalObjectId
BEGIN
    RETURN first_user_oid > ANY (functions) OR EXISTS (
        SELECT FROM unnest(functions) function, outbox._dependents('pg_proc', function)
        WHERE CASE classid
            WHEN 'pg_operator'::regclass THEN true
            WHEN 'pg_trigger'::regclass
                THEN starts_with((SELECT tgname FROM pg_trigger WHERE oid = objid), outbox._trigger_prefix())
            WHEN 'pg_proc'::regclass
                THEN (SELECT pronamespace FROM pg_proc WHERE oid = objid) = 'outbox'::regnamespace END);
END $$;

-- Whether DDL on these objects concerns the extension. A schema stands for its tables and functions. With
-- `reaches_descendants`, a table also stands for its ancestors and descendants, and so does each table that its foreign
-- keys refer to, since retention's deletes may cascade from there.
CREATE FUNCTION outbox._uses_any(tables oid[], functions oid[], schemas oid[], reaches_descendants boolean)
RETURNS boolean LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off AS $$
BEGIN
    IF schemas <> '{}' THEN
        IF 'pg_catalog'::regnamespace::oid = ANY (schemas) THEN
            RETURN true;
        END IF;
        SELECT tables || array_agg(objid) FILTER (WHERE classid = 'pg_class'::regclass),
               functions || array_agg(objid) FILTER (WHERE classid = 'pg_proc'::regclass)
        INTO tables, functions
        FROM unnest(schemas) schema, outbox._dependents('pg_namespace', schema);
    END IF;
    IF functions <> '{}' AND outbox._uses_function(functions) OR tables <> '{}' AND outbox._uses_table(tables) THEN
        RETURN true;
    ELSIF tables = '{}' OR NOT reaches_descendants THEN
        RETURN false;
    END IF;
    -- DDL on a partition cannot break a query that reads its ancestor.
    RETURN outbox._uses_table(ARRAY(SELECT member::oid FROM unnest(tables) named, outbox._self_and_descendants(named) member
                                    WHERE member <> named))
        OR outbox._is_configured(ARRAY(
               SELECT outbox._ancestors(named)::oid FROM unnest(tables) named
               UNION
               SELECT outbox._ancestors_and_descendants(confrelid)::oid FROM pg_constraint
               WHERE conrelid = ANY (tables) AND contype = 'f'));
END $$;

CREATE FUNCTION outbox._granted_objects(command pg_ddl_command) RETURNS oid[]
LANGUAGE c STRICT STABLE AS 'MODULE_PATHNAME', 'outbox_granted_objects';

-- The tables that have a column of a type, also as an array or under a domain, or that are declared OF it.
CREATE FUNCTION outbox._tables_of_type(changed oid) RETURNS SETOF oid
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
BEGIN
    RETURN QUERY
        WITH RECURSIVE types (type) AS (
            SELECT changed
            UNION SELECT objid FROM types, outbox._dependents('pg_type', type) WHERE classid = 'pg_type'::regclass)
        SELECT objid FROM types, outbox._dependents('pg_type', type) WHERE classid = 'pg_class'::regclass;
END $$;

-- At the end of a command: the tables that it has created or changed, or NULL if none concerns the extension. A
-- partition that it has `attached` stands in for its parent, whose other partitions are as they were. 0 is none.
CREATE FUNCTION outbox._touched_tables(attached oid, reaches_descendants boolean) RETURNS oid[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
DECLARE
    changed record;
    tables oid[] := '{}';
BEGIN
    FOR changed IN
        SELECT classid::regclass AS catalog, objid FROM pg_event_trigger_ddl_commands() WHERE attached = 0
        UNION
        SELECT CASE object_type WHEN 'TABLE' THEN 'pg_class' ELSE 'pg_namespace' END::regclass,
               unnest(outbox._granted_objects(command))
        FROM pg_event_trigger_ddl_commands() WHERE object_type IN ('TABLE', 'SCHEMA')
        UNION
        SELECT 'pg_class', attached WHERE attached <> 0
    LOOP
        IF changed.catalog = 'pg_class'::regclass THEN
            -- ALTER TYPE ... RENAME ATTRIBUTE reports the relation behind the type.
            tables := tables || changed.objid || ARRAY(SELECT outbox._tables_of_type(reltype) FROM pg_class
                                                       WHERE oid = changed.objid AND relkind = 'c');
        ELSIF changed.catalog = 'pg_type'::regclass THEN
            tables := tables || ARRAY(SELECT outbox._tables_of_type(changed.objid));
        ELSIF changed.catalog = 'pg_trigger'::regclass THEN
            tables := tables || ARRAY(SELECT tgrelid FROM pg_trigger WHERE oid = changed.objid);
        ELSIF changed.catalog = 'pg_policy'::regclass THEN
            tables := tables || ARRAY(SELECT polrelid FROM pg_policy WHERE oid = changed.objid);
        ELSIF changed.catalog = 'pg_namespace'::regclass THEN
            tables := tables || ARRAY(SELECT objid FROM outbox._dependents('pg_namespace', changed.objid)
                                      WHERE classid = 'pg_class'::regclass);
        END IF;
    END LOOP;
    RETURN CASE WHEN outbox._uses_any(tables, '{}', '{}', reaches_descendants) THEN tables END;
END $$;

-- The tables whose definition or triggers a command has changed. `attached` is as above.
CREATE FUNCTION outbox._changed_tables(attached oid) RETURNS TABLE (changed regclass, created boolean)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
BEGIN
    RETURN QUERY
        SELECT CASE WHEN attached <> 0 THEN attached
                    WHEN object_type = 'trigger' THEN (SELECT tgrelid FROM pg_trigger WHERE oid = objid)
                    ELSE objid END::regclass,
               bool_or(command_tag = 'CREATE TABLE')
        FROM pg_event_trigger_ddl_commands() WHERE object_type IN ('table', 'foreign table', 'trigger')
        GROUP BY 1 ORDER BY 2 DESC, 1;
END $$;

-- In sql_drop: whether the command has dropped a stored query, or a table that is used or a part of one.
CREATE FUNCTION outbox._uses_dropped() RETURNS boolean
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    tables oid[];
    has_query boolean;
BEGIN
    SELECT array_agg(CASE WHEN classid = 'pg_class'::regclass THEN objid
                          ELSE to_regclass(format('%I.%I', address_names[1], address_names[2]))::oid END)
               FILTER (WHERE object_type IN ('table', 'table column', 'trigger', 'policy')),
           bool_or(object_type = 'function' AND schema_name = 'outbox')
    INTO tables, has_query
    FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary;
    RETURN has_query IS TRUE OR tables IS NOT NULL AND outbox._uses_table(tables);
END $$;

-- In table_rewrite. A table that has left its outbox may still have copies of deleted rows.
CREATE FUNCTION outbox._uses_rewritten() RETURNS boolean
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
DECLARE
    rewritten oid := pg_event_trigger_table_rewrite_oid();
BEGIN
    RETURN outbox._uses_table(ARRAY[rewritten]) OR EXISTS (SELECT FROM outbox._deleted_rows WHERE leaf = rewritten);
END $$;

-- The four event triggers of control/triggers/event_triggers.sql.
CREATE FUNCTION outbox._at_ddl_command_start() RETURNS event_trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_ddl_command_start';

CREATE FUNCTION outbox._at_ddl_command_end() RETURNS event_trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_ddl_command_end';

CREATE FUNCTION outbox._at_sql_drop() RETURNS event_trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_sql_drop';

CREATE FUNCTION outbox._at_table_rewrite() RETURNS event_trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_table_rewrite';
