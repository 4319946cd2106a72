-- What the server's catalogs say about users' tables and functions.

-- The table with its partitions or inheritance children, at any depth. Unlike pg_partition_tree, no locks. Where one
-- table has most of the partitions, the planner would read all of pg_inherits at each step, so it is held to the index.
CREATE FUNCTION outbox._self_and_descendants(relation regclass) RETURNS SETOF regclass
LANGUAGE plpgsql STABLE ROWS 3 SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
BEGIN
    RETURN QUERY
        WITH RECURSIVE tree (member) AS (
            SELECT relation::oid
            UNION
            SELECT child.* FROM tree, LATERAL (SELECT inhrelid FROM pg_inherits WHERE inhparent = member OFFSET 0) child)
        SELECT member::regclass FROM tree;
END $$;

-- The table with those that it is a partition or child of, at any depth.
CREATE FUNCTION outbox._ancestors(relation regclass) RETURNS SETOF regclass
LANGUAGE plpgsql STABLE ROWS 3 SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
BEGIN
    RETURN QUERY
        WITH RECURSIVE line (member) AS (
            SELECT relation::oid
            UNION
            SELECT parent.* FROM line, LATERAL (SELECT inhparent FROM pg_inherits WHERE inhrelid = member OFFSET 0) parent)
        SELECT member::regclass FROM line;
END $$;

CREATE FUNCTION outbox._ancestors_and_descendants(relation regclass) RETURNS SETOF regclass
LANGUAGE sql STABLE ROWS 3
BEGIN ATOMIC
    SELECT * FROM outbox._ancestors(relation) UNION SELECT * FROM outbox._self_and_descendants(relation);
END;

-- The part of the tree under `root` that DDL on its ancestor or descendant `changed` can have changed.
CREATE FUNCTION outbox._changed_part(root regclass, changed regclass) RETURNS regclass
LANGUAGE sql STABLE
RETURN CASE WHEN root IN (SELECT * FROM outbox._ancestors(changed)) THEN changed ELSE root END;

-- The objects that depend on one. OFFSET keeps a caller's conditions from leading the planner to another index.
CREATE FUNCTION outbox._dependents(catalog regclass, object oid) RETURNS TABLE (classid oid, objid oid)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT classid, objid FROM pg_depend WHERE refclassid = catalog AND refobjid = object OFFSET 0;
END;

CREATE FUNCTION outbox._columns(relation regclass) RETURNS SETOF pg_attribute
LANGUAGE sql STABLE ROWS 10 AS $$
    SELECT * FROM pg_catalog.pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped
$$;

CREATE FUNCTION outbox._has_column(relation regclass, name name) RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_attribute WHERE attrelid = relation AND attname = name AND attnum > 0);

CREATE FUNCTION outbox._base_type(relation regclass, name name) RETURNS regtype
LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE types (type) AS (
        SELECT atttypid FROM pg_attribute WHERE attrelid = relation AND attname = name
        UNION ALL SELECT (SELECT typbasetype FROM pg_type WHERE oid = type) FROM types WHERE type <> 0)
    SELECT type::regtype FROM types WHERE (SELECT typtype FROM pg_type WHERE oid = type) <> 'd';
END;

CREATE FUNCTION outbox._short_hash(value text) RETURNS text
LANGUAGE sql STABLE
RETURN left(encode(sha256(convert_to(value, getdatabaseencoding())), 'hex'), 8);

CREATE FUNCTION outbox._primary_key(relation regclass) RETURNS text[]
LANGUAGE sql STABLE
RETURN ARRAY(SELECT attname::text
             FROM pg_constraint, unnest(conkey) WITH ORDINALITY key (number, place), pg_attribute
             WHERE conrelid = relation AND contype = 'p' AND attrelid = relation AND attnum = number ORDER BY place);

CREATE FUNCTION outbox._text_array(list jsonb) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN list <> 'null' THEN ARRAY(SELECT jsonb_array_elements_text(list)) END;

CREATE FUNCTION outbox._drop_trigger(relation regclass, name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relation AND tgname = name) THEN
        PERFORM outbox._run_as(outbox._owner(relation), format('DROP TRIGGER %I ON %s', name, relation));
    END IF;
END $$;

CREATE FUNCTION outbox._called_functions(tree pg_node_tree) RETURNS SETOF oid
LANGUAGE c STRICT IMMUTABLE ROWS 3 AS 'MODULE_PATHNAME', 'outbox_called_functions';

CREATE FUNCTION outbox._uses_parameter(tree pg_node_tree, number int) RETURNS boolean
LANGUAGE c STRICT IMMUTABLE AS 'MODULE_PATHNAME', 'outbox_uses_parameter';

-- Whether an expression has both a whole row, and = or <> between rows.
CREATE FUNCTION outbox._compares_whole_rows(tree pg_node_tree) RETURNS boolean
LANGUAGE c STRICT IMMUTABLE AS 'MODULE_PATHNAME', 'outbox_compares_whole_rows';

-- The predicate that a capture's trigger holds, under today's names; see extension/capture/predicate.hpp. It shows
-- no more than pg_get_triggerdef() shows everyone, so that views can call it.
CREATE FUNCTION outbox._predicate_text(relation regclass, trigger_name name) RETURNS text
LANGUAGE c STRICT STABLE AS 'MODULE_PATHNAME', 'outbox_predicate_text';

CREATE FUNCTION outbox._role_name(role oid) RETURNS text
LANGUAGE sql STABLE RETURN CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END;

-- The key columns of the table's first index that is marked so. NULL if there is none.
CREATE FUNCTION outbox._index_key(relation regclass, is_primary boolean, must_be_usable boolean) RETURNS name[]
LANGUAGE sql STABLE
RETURN (SELECT array_agg(attname ORDER BY place)
        FROM pg_index, unnest(indkey) WITH ORDINALITY k (number, place)
        JOIN pg_attribute ON attrelid = relation AND attnum = number
        WHERE indrelid = relation AND place <= indnkeyatts
          AND CASE WHEN is_primary THEN indisprimary ELSE indisreplident END
          AND (indisvalid AND indimmediate OR NOT must_be_usable));

CREATE FUNCTION outbox._check_columns(relation regclass, argument text, names text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    existing text[] := ARRAY(SELECT attname FROM outbox._columns(relation));
    name text;
BEGIN
    FOREACH name IN ARRAY coalesce(names, '{}') LOOP
        IF name IS NULL OR name <> ALL (existing) THEN
            PERFORM outbox._fail('42703', format('column "%s" of table %s does not exist', name, relation),
                concat(format('It is named by %s.', argument),
                       ' Did you mean "' || outbox._nearest_name(name, existing) || '"?'));
        ELSIF (SELECT count(*) FROM unnest(names) other WHERE other = name) > 1 THEN
            PERFORM outbox._fail('42701', format('column "%s" appears twice in %s', name, argument), 'Name it once.');
        ELSIF EXISTS (SELECT FROM outbox._columns(relation) WHERE attname = name AND attgenerated = 'v') THEN
            PERFORM outbox._fail('0A000',
                format('column "%s" of table %s is a virtual generated column', name, relation),
                                 'Its value is not in the row. Use a stored generated column.');
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION outbox._check_column(relation regclass, argument text, name name, types regtype[] DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._check_columns(relation, argument, array_remove(ARRAY[name::text], NULL));
    IF outbox._base_type(relation, name) <> ALL (types) THEN
        PERFORM outbox._fail('42804',
            format('column "%s" of outbox %s cannot be of type %s', name, relation, outbox._base_type(relation, name)),
            format('The %s takes one of: %s.', argument, array_to_string(types, ', ')));
    END IF;
END $$;
