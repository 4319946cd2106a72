-- What migrations have left for a commit to check, or for a user to decide.

CREATE TABLE outbox._former_names (
    relation      regclass NOT NULL, -- 0 once it is dropped
    column_name   name,              -- as the column is called now, since a restore renumbers it. NULL for the table
    schema_name   name,              -- of a table
    name          name NOT NULL,
    purpose       text NOT NULL,
    fix           text NOT NULL,
    given_up_by   xid8 NOT NULL DEFAULT pg_current_xact_id()
);
ALTER TABLE outbox._former_names REPLICA IDENTITY FULL; -- see outbox._configuration
SELECT pg_extension_config_dump('outbox._former_names',
                                'WHERE relation::oid = 0 OR relation::oid IN (SELECT oid FROM pg_catalog.pg_class)');

CREATE TABLE outbox._unsent_changes (
    relation   regclass NOT NULL, -- with event_type, a capture or an aggregate
    event_type text COLLATE "C",  -- NULL for a CDC table
    severity   text NOT NULL,
    cause      text NOT NULL,
    noted_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    resent_to  text[] NOT NULL DEFAULT '{}' -- the streams that have replayed a CDC table since
);
ALTER TABLE outbox._unsent_changes REPLICA IDENTITY FULL; -- see outbox._configuration
SELECT pg_extension_config_dump('outbox._unsent_changes', 'WHERE relation::oid IN (SELECT oid FROM pg_catalog.pg_class)');

CREATE TABLE outbox._followed_keys (
    relation oid PRIMARY KEY,
    names    name[] NOT NULL,
    numbers  smallint[] NOT NULL
);
