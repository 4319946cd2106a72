\i sql/include/start.sql
CREATE DOMAIN document AS jsonb;
CREATE TABLE events (id bigint, kind text, k text, at timestamptz, trace text, payload document, n int);

SELECT outbox.register_table('events');
SELECT outbox.register_table('events', operations => '{insert,insert}');
SELECT * FROM outbox.event_types;
SELECT refused($$ SELECT outbox.register_table('events', 'other', key_column => 'k') $$);
SELECT outbox.register_table('events', type_column => 'kind', key_column => 'k', time_column => 'at', order_column => 'id',
                             header_columns => '{trace}', append_only => true, retention => '1 week', replace => true);
SELECT * FROM outbox.event_types;
SELECT refused($$ SELECT outbox.alter_table('events', operations => '{update}', append_only => false) $$);
ALTER TABLE events REPLICA IDENTITY FULL;
SELECT outbox.alter_table('events', operations => '{update,insert}',
                          reset => '{payload_column,type_column,append_only,retention}');
SELECT * FROM outbox.event_types;
ALTER TABLE events REPLICA IDENTITY DEFAULT;

-- Bad settings
SELECT refused(format('SELECT outbox.alter_table(''events'', %s)', setting)) FROM unnest(ARRAY[
    $$event_type => 'a b'$$, $$id_column => 'idd'$$, $$key_column => 'ctid'$$, $$payload_column => 'n'$$,
    $$time_column => 'k'$$, $$order_column => 'payload'$$, $$header_columns => '{trace,trace}'$$,
    $$header_columns => '{NULL}'$$, $$header_columns => array_fill('k'::text, '{65}')$$,
    $$operations => '{}'$$, $$operations => '{upsert}'$$, $$operations => '{delete}'$$, $$append_only => true$$,
    $$retention => '1 day', reset => '{time_column}'$$, $$reset => '{key}'$$]) setting;
ALTER TABLE events REPLICA IDENTITY FULL;
SELECT outbox.alter_table('events', operations => '{delete}');
SELECT refused($$ SELECT outbox.alter_table('events', retention => '1 day') $$);

-- Bad tables
CREATE UNLOGGED TABLE unlogged (id int, payload json);
CREATE TEMPORARY TABLE temporary (id int, payload json);
CREATE FOREIGN DATA WRAPPER nothing;
CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing;
CREATE FOREIGN TABLE remote (id int, payload json) SERVER nowhere;
CREATE VIEW seen AS TABLE unlogged;
CREATE TABLE parent (id int, payload json);
CREATE TABLE child () INHERITS (parent);
CREATE TABLE bare (id int);
SELECT outbox.create_event_type('made');
SELECT refused(format('SELECT outbox.register_table(%L)', name))
FROM unnest('{NULL,missing,unlogged,temporary,remote,seen,parent,bare,made_outbox,pg_authid}'::text[]) name;
SELECT refused($$ SELECT outbox.register_table('child', id_column => NULL) $$);
SELECT refused($$ SELECT outbox.alter_table('bare', key_column => 'id') $$);

-- Partitions
CREATE TABLE parts (id int, payload json) PARTITION BY LIST (id);
CREATE TABLE part1 PARTITION OF parts FOR VALUES IN (1);
CREATE UNLOGGED TABLE part2 PARTITION OF parts FOR VALUES IN (2);
SELECT refused($$ SELECT outbox.register_table('parts') $$);
DROP TABLE part2;
SELECT outbox.register_table('part1');
SELECT refused($$ SELECT outbox.register_table('parts') $$);
SELECT outbox.unregister('part1');
BEGIN;
SELECT outbox.register_table('parts');
SELECT relation::regclass FROM pg_locks WHERE mode = 'ShareRowExclusiveLock' AND relation::regclass::text ~ '^part' ORDER BY 1;
COMMIT;
SELECT refused($$ SELECT outbox.register_table('part1') $$);
SELECT refused($$ CREATE UNLOGGED TABLE part2 PARTITION OF parts FOR VALUES IN (2) $$);
SELECT refused($$ CREATE FOREIGN TABLE part2 PARTITION OF parts FOR VALUES IN (2) SERVER nowhere $$);
SELECT refused($$ ALTER TABLE parts ATTACH PARTITION unlogged FOR VALUES IN (2) $$);
SELECT refused($$ ALTER TABLE part1 SET UNLOGGED $$);
CREATE TABLE loose (LIKE parts);
SELECT outbox.register_table('loose');
SELECT refused($$ ALTER TABLE parts ATTACH PARTITION loose FOR VALUES IN (2) $$);
SELECT refused($$ CREATE TABLE heir () INHERITS (loose) $$);
ALTER TABLE part1 REPLICA IDENTITY FULL;
SELECT outbox.alter_table('parts', operations => '{insert,delete}');
CREATE TABLE part3 PARTITION OF parts FOR VALUES IN (3);
SELECT relreplident FROM pg_class WHERE oid = 'part3'::regclass;
SELECT refused($$ ALTER TABLE part3 REPLICA IDENTITY DEFAULT $$);

-- Schema changes
ALTER TABLE events RENAME k TO routing_key;
ALTER TABLE events RENAME trace TO traceparent;
ALTER TABLE events RENAME n TO unused;
SELECT key_column, header_columns FROM outbox.event_types WHERE outbox = 'events'::regclass;
SELECT outbox.register_table('child');
ALTER TABLE parent RENAME payload TO body;
SELECT payload_column FROM outbox.event_types WHERE outbox = 'child'::regclass;
SELECT refused($$ ALTER TABLE parent DROP body $$);
SELECT refused($$ ALTER TABLE events DROP traceparent $$);
SELECT refused($$ ALTER TABLE events ALTER at TYPE text $$);
SELECT refused($$ ALTER TABLE events SET UNLOGGED $$);
ALTER TABLE events DROP unused, ALTER id TYPE numeric;

-- Removing
SELECT outbox.unregister('events');
SELECT refused($$ SELECT outbox.unregister('events') $$);
SELECT outbox.unregister('events', if_exists => true);
SELECT outbox.unregister(to_regclass('missing'), if_exists => true);
DROP TABLE parts, loose;
SELECT outbox FROM outbox.event_types ORDER BY 1;
DROP FOREIGN DATA WRAPPER nothing CASCADE;
\i sql/include/finish.sql
