\echo Use "CREATE EXTENSION pg_outbox" to load this file. \quit

SET LOCAL search_path = pg_catalog, pg_temp;

CREATE SCHEMA outbox;
GRANT USAGE ON SCHEMA outbox TO PUBLIC;

-- A server keeps the library that it started with, whatever has been installed since.
CREATE FUNCTION outbox._loaded_version() RETURNS text
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_library_version';

DO $$
DECLARE
    wanted text := (SELECT extversion FROM pg_extension WHERE extname = 'pg_outbox');
BEGIN
    IF outbox._loaded_version() <> wanted THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('cannot create pg_outbox %s while version %s of its library is loaded',
                             wanted, outbox._loaded_version()),
            HINT = 'Restart the server.';
    END IF;
END $$;

DROP FUNCTION outbox._loaded_version();
