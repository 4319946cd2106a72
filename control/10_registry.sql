-- Which tables are outboxes, and how their rows become events.
--
-- Decoding reads this table as of each change (pg/registry.cpp), old WAL in its old layout. So it may
-- only gain nullable columns at its end, and nothing in it may be stored out of line. It refuses
-- ON CONFLICT. Columns are named rather than numbered, because a restore renumbers them.
CREATE TABLE outbox._outboxes (
    relation        regclass PRIMARY KEY,
    generated       boolean NOT NULL, -- made by create_event_type, with the standard columns
    event_type      text COLLATE "C", -- may hold {op}; with type_column, the type of rows that name none
    id_column       name NOT NULL,
    payload_column  name,             -- NULL sends the whole row
    key_column      name,
    type_column     name,
    time_column     name,
    order_column    name,
    header_columns  name[],           -- a json or jsonb column gives a header per member
    operations      text[] NOT NULL,  -- of insert, update and delete
    append_only     boolean NOT NULL,
    retention       interval,
    purge_uncovered boolean NOT NULL DEFAULT false, -- retention also takes rows that no stream covers
    source          regclass          -- the business table that a generated outbox stands beside
) WITH (user_catalog_table = true);

ALTER TABLE outbox._outboxes
    ALTER event_type SET STORAGE PLAIN,
    ALTER header_columns SET STORAGE PLAIN,
    ALTER operations SET STORAGE PLAIN;

SELECT pg_extension_config_dump('outbox._outboxes', '');
