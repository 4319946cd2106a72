-- A fresh extension and an empty schema "shop", with output that is the same on every server version.
\set ECHO none
\set SHOW_CONTEXT never
\pset format unaligned
\pset tuples_only on
\pset null NULL
SET client_min_messages = warning;
CREATE EXTENSION pg_outbox;
CREATE SCHEMA shop;
GRANT USAGE ON SCHEMA shop TO PUBLIC;
SET search_path = shop;
SET IntervalStyle = postgres;
RESET client_min_messages;

-- The SQLSTATE, message and hint of a statement that must fail.
CREATE FUNCTION refused(statement text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    hint text;
BEGIN
    EXECUTE statement;
    RETURN 'NOT REFUSED';
EXCEPTION WHEN OTHERS THEN
    GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
    RETURN format('%s %s%s', SQLSTATE, SQLERRM, E'\n      ' || nullif(hint, ''));
END $$;

-- The events added to an outbox since the last call.
CREATE FUNCTION drain(outbox regclass) RETURNS TABLE (op text, key text, payload json) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY EXECUTE format(
        'WITH gone AS (DELETE FROM %s RETURNING *) SELECT op, key, payload FROM gone ORDER BY seq', outbox);
END $$;
\set ECHO all
