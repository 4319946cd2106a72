-- What the server's catalogs say about users' tables and functions.

-- The table with its partitions or inheritance children, at any depth. Unlike pg_partition_tree, no locks.
CREATE FUNCTION outbox._self_and_descendants(relation regclass) RETURNS SETOF regclass
LANGUAGE sql STABLE ROWS 3
BEGIN ATOMIC
    WITH RECURSIVE tree (member) AS (
        SELECT relation::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = member)
    SELECT member::regclass FROM tree;
END;

-- The table with those that it is a partition or child of, at any depth.
CREATE FUNCTION outbox._ancestors(relation regclass) RETURNS SETOF regclass
LANGUAGE sql STABLE ROWS 3
BEGIN ATOMIC
    WITH RECURSIVE line (member) AS (
        SELECT relation::oid UNION SELECT inhparent FROM pg_inherits JOIN line ON inhrelid = member)
    SELECT member::regclass FROM line;
END;

CREATE FUNCTION outbox._ancestors_and_descendants(relation regclass) RETURNS SETOF regclass
LANGUAGE sql STABLE ROWS 3
BEGIN ATOMIC
    SELECT * FROM outbox._ancestors(relation) UNION SELECT * FROM outbox._self_and_descendants(relation);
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
        UNION ALL SELECT typbasetype FROM pg_type JOIN types ON oid = type WHERE typtype = 'd')
    SELECT type::regtype FROM types JOIN pg_type ON oid = type WHERE typtype <> 'd';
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
LANGUAGE sql IMMUTABLE ROWS 3
BEGIN ATOMIC
    SELECT DISTINCT found[1]::oid
    FROM regexp_matches(tree::text COLLATE "C", ':(?:funcid|opfuncid|aggfnoid|winfnoid) ([0-9]+)', 'g') found;
END;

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
