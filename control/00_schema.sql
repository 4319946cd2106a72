\echo Use "CREATE EXTENSION pg_outbox" to load this file. \quit

SET LOCAL search_path = pg_catalog, pg_temp;

CREATE SCHEMA outbox;
GRANT USAGE ON SCHEMA outbox TO PUBLIC;
