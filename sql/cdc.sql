\i sql/include/start.sql
CREATE TABLE orders (id int PRIMARY KEY, code text NOT NULL, region text);
CREATE VIEW registered AS SELECT outbox, event_type, operations, cdc, key_columns, retention FROM outbox.event_types;

SELECT outbox.register_cdc('orders', 'order.{op}');
SELECT outbox.register_cdc('orders', 'order.{op}', '{delete,truncate,update,insert,insert}');
TABLE registered;
-- A repeated call may differ in truncate alone.
SELECT outbox.register_cdc('orders', 'order.{op}', '{insert,update,delete}');
TABLE registered;
SELECT refused($$ SELECT outbox.register_cdc('orders', 'order.{op}', '{insert,truncate}') $$);
SELECT refused($$ SELECT outbox.register_cdc('orders', 'other') $$);
SELECT outbox.register_cdc('orders', 'order', '{truncate,insert}', '{region,code}', replace => true);
TABLE registered;
SELECT outbox.alter_cdc('orders', reset => '{operations,key_columns}');
TABLE registered;

-- Bad settings
SELECT refused(format('SELECT outbox.alter_cdc(''orders'', %s)', setting)) FROM unnest(ARRAY[
    $$event_type => 'a b'$$, $$reset => '{event_type}'$$, $$operations => '{}'$$, $$operations => '{trunc}'$$,
    $$key_columns => '{cod}'$$, $$key_columns => '{id,id}'$$, $$key_columns => array_fill('id'::text, '{33}')$$,
    $$key_columns => '{code}'$$]) setting;

-- It is never purged, and is no outbox of the other kind.
SELECT refused($$ SELECT outbox.alter_table('orders', retention => '1 day') $$);
SELECT refused($$ SELECT outbox.register_table('orders', payload_column => NULL, replace => true) $$);
CREATE TABLE events (id int PRIMARY KEY, payload jsonb);
SELECT outbox.register_table('events');
SELECT refused($$ SELECT outbox.register_cdc('events', 'e', replace => true) $$);
SELECT outbox.unregister('events');

-- The replica identity must give the key.
CREATE TABLE keyless (n int NOT NULL);
SELECT refused($$ SELECT outbox.register_cdc('keyless', 'k') $$);
SELECT refused($$ SELECT outbox.register_cdc('keyless', 'k', key_columns => '{}') $$);
SELECT outbox.register_cdc('keyless', 'k', '{insert}', '{}');
CREATE UNIQUE INDEX keyless_n ON keyless (n);
ALTER TABLE keyless REPLICA IDENTITY USING INDEX keyless_n;
SELECT outbox.alter_cdc('keyless', reset => '{operations,key_columns}');
CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
SELECT refused($$ SELECT outbox.register_cdc('deferred', 'd') $$);
ALTER TABLE deferred REPLICA IDENTITY FULL;
SELECT outbox.register_cdc('deferred', 'd');
CREATE UNLOGGED TABLE unlogged (id int PRIMARY KEY);
SELECT refused($$ SELECT outbox.register_cdc('unlogged', 'u') $$);
SELECT refused($$ SELECT outbox.register_cdc('registered', 'v') $$);

-- DDL that takes the identity away warns, and writes go on.
DROP INDEX keyless_n;
ALTER TABLE orders REPLICA IDENTITY NOTHING;
INSERT INTO orders VALUES (1, 'a');
UPDATE orders SET code = 'b';
ALTER TABLE orders REPLICA IDENTITY FULL;
ALTER TABLE orders DROP CONSTRAINT orders_pkey;
ALTER TABLE orders ADD PRIMARY KEY (id, code);

-- Named key columns follow a rename, and cannot be dropped.
SELECT outbox.alter_cdc('orders', key_columns => '{region}');
ALTER TABLE orders RENAME region TO area;
SELECT key_columns FROM registered WHERE outbox = 'orders'::regclass;
SELECT refused('ALTER TABLE orders DROP area');

-- A new partition gets the identity that it needs, or that its parent has.
CREATE TABLE parts (id int PRIMARY KEY, n int) PARTITION BY LIST (id);
SELECT outbox.register_cdc('parts', 'p');
CREATE TABLE parts1 PARTITION OF parts FOR VALUES IN (1);
ALTER TABLE parts REPLICA IDENTITY FULL;
CREATE TABLE parts2 PARTITION OF parts FOR VALUES IN (2);
SELECT relname, relreplident FROM pg_class WHERE relname IN ('parts1', 'parts2') ORDER BY 1;
SELECT refused($$ SELECT outbox.alter_cdc('parts', key_columns => '{n}') $$);
SELECT refused($$ SELECT outbox.register_cdc('parts1', 'p') $$);

SELECT outbox.unregister('orders');
DROP TABLE parts, keyless, deferred;
TABLE registered;
\i sql/include/finish.sql
