-- Applies the statements of an installation script to a database that has an earlier version's objects.
--
-- A routine, view or type keeps its OID wherever the server allows it, because users' objects and running
-- statements refer to that. Otherwise the former one is retired: renamed, to be dropped at the end.

-- The earlier version's objects. `is_kept` is set once a definition has taken one over.
CREATE TEMP TABLE former (
    catalog  regclass,
    object   oid,
    kind     text,
    name     name,
    is_kept  boolean DEFAULT false,
    PRIMARY KEY (name, catalog, object)
);

CREATE FUNCTION pg_temp.retired_name(object oid) RETURNS name
LANGUAGE sql RETURN '_retired_' || object;

CREATE FUNCTION pg_temp.rename(member former, name name) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    identity text := (pg_identify_object(member.catalog, member.object, 0)).identity;
BEGIN
    IF NOT starts_with(identity || '(', format('outbox.%I(', name)) THEN
        EXECUTE format('ALTER %s %s RENAME TO %I', member.kind, identity, name);
    END IF;
END $$;

-- Retires the former objects of this name that no definition has taken over.
CREATE FUNCTION pg_temp.retire(of_kind text, of_name name) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_temp.rename(f, pg_temp.retired_name(object))
    FROM former f WHERE (kind, name) = (of_kind, of_name) AND NOT is_kept;
END $$;

-- Runs a CREATE FUNCTION or CREATE PROCEDURE as CREATE OR REPLACE. If the server refuses that, as for another result
-- type, the former routine is retired and a new one is made. The routine that was defined is recognised by its new row
-- in pg_proc, which spares parsing the statement's argument types.
CREATE FUNCTION pg_temp.define_routine(routine name, statement text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    candidate former;
    rows_before tid[];
    defined oid;
BEGIN
    -- If the name is overloaded, defining the first overload has retired the other former ones. They get their name
    -- back, so that this statement can replace one of them.
    FOR candidate IN SELECT * FROM former WHERE (kind, name) = ('ROUTINE', routine) AND NOT is_kept LOOP
        IF NOT EXISTS (SELECT FROM pg_proc retired JOIN pg_proc present USING (pronamespace, proargtypes)
                       WHERE retired.oid = candidate.object AND present.proname = routine) THEN
            PERFORM pg_temp.rename(candidate, routine);
        END IF;
    END LOOP;

    rows_before := ARRAY(SELECT ctid FROM pg_proc WHERE proname = routine);
    BEGIN
        EXECUTE regexp_replace(statement, '^CREATE(\s+OR\s+REPLACE)?', 'CREATE OR REPLACE', 'i');
    EXCEPTION WHEN invalid_function_definition OR wrong_object_type THEN
        PERFORM pg_temp.retire('ROUTINE', routine);
        rows_before := ARRAY(SELECT ctid FROM pg_proc WHERE proname = routine);
        EXECUTE statement;
    END;
    SELECT oid INTO STRICT defined FROM pg_proc
    WHERE proname = routine AND pronamespace = 'outbox'::regnamespace AND ctid <> ALL (rows_before);

    UPDATE former SET is_kept = true WHERE (kind, name, object) = ('ROUTINE', routine, defined);
    IF NOT FOUND THEN
        PERFORM pg_temp.succeed('pg_proc', defined, routine);
    END IF;
    PERFORM pg_temp.retire('ROUTINE', routine);
END $$;

CREATE FUNCTION pg_temp.define_view(view name, statement text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE regexp_replace(statement, '^CREATE(\s+OR\s+REPLACE)?', 'CREATE OR REPLACE', 'i');
    UPDATE former SET is_kept = true WHERE (kind, name) = ('VIEW', view);
EXCEPTION WHEN invalid_table_definition THEN
    PERFORM pg_temp.retire('VIEW', view);
    EXECUTE statement;
    PERFORM pg_temp.succeed('pg_class', format('outbox.%I', view)::regclass, view);
END $$;

CREATE FUNCTION pg_temp.shape(type oid) RETURNS text
LANGUAGE sql
RETURN (SELECT ROW(typtype,
                   ARRAY(SELECT ROW(attname, atttypid, atttypmod, attcollation) FROM pg_attribute
                         WHERE attrelid = typrelid AND NOT attisdropped ORDER BY attnum),
                   ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = type ORDER BY enumsortorder))::text
        FROM pg_type WHERE oid = type);

-- There is no CREATE OR REPLACE TYPE, so the new one is made beside the former and compared.
CREATE FUNCTION pg_temp.define_type(type name, statement text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    candidate former := (SELECT f FROM former f WHERE (kind, name) = ('TYPE', type));
    defined regtype;
BEGIN
    PERFORM pg_temp.retire('TYPE', type);
    EXECUTE statement;
    defined := format('outbox.%I', type);
    IF pg_temp.shape(defined) = pg_temp.shape(candidate.object) THEN
        EXECUTE format('DROP TYPE %s', defined);
        PERFORM pg_temp.rename(candidate, type);
        UPDATE former SET is_kept = true WHERE (kind, name) = ('TYPE', type);
    ELSE
        PERFORM pg_temp.succeed('pg_type', defined, type);
    END IF;
END $$;

-- An object that replaces another gets that one's privileges, and not today's default ones.
CREATE FUNCTION pg_temp.succeed(of_catalog regclass, successor oid, of_name name) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM former WHERE (catalog, name) = (of_catalog, of_name) AND NOT is_kept) THEN
        PERFORM pg_temp.reset_privileges(of_catalog, successor);
    END IF;
END $$;

CREATE FUNCTION pg_temp.define_one(statement text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    -- The words before the first name in schema outbox, and that name.
    head text[] := regexp_match(left(statement, 200), '^([A-Za-z\s]+)\soutbox\.(\w+)');
    command text := regexp_replace(upper(head[1] COLLATE "C"), '\s+(OR\s+REPLACE\s+)?', ' ', 'g');
    stored CONSTANT text := '^CREATE\s+(SCHEMA|(UNLOGGED\s+)?(TABLE|SEQUENCE)|(UNIQUE\s+)?INDEX)\s';
BEGIN
    IF command IN ('CREATE FUNCTION', 'CREATE PROCEDURE') THEN
        PERFORM pg_temp.define_routine(head[2], statement);
    ELSIF command = 'CREATE VIEW' THEN
        PERFORM pg_temp.define_view(head[2], statement);
    ELSIF command = 'CREATE TYPE' THEN
        PERFORM pg_temp.define_type(head[2], statement);
    ELSIF statement ~* stored THEN
        EXECUTE regexp_replace(statement, stored, '\&IF NOT EXISTS ', 'i');
    ELSIF command IN ('ALTER TABLE', 'INSERT INTO') AND statement !~* '\m(EN|DIS)ABLE\s+(\w+\s+)?TRIGGER\M'
          AND EXISTS (SELECT FROM former WHERE (kind, name) = ('TABLE', head[2]::name)) THEN
        NULL; -- Only a migration changes a table that exists.
    ELSIF statement ~* '^(CREATE|ALTER|COMMENT\s+ON)\s+EVENT\s+TRIGGER\s' THEN
        INSERT INTO postponed (statement) VALUES (statement);
    ELSE
        EXECUTE statement;
    END IF;
END $$;
