\i sql/include/start.sql
CREATE TABLE orders (id int PRIMARY KEY);

-- Names
SELECT outbox.create_event_type('order.paid');
SELECT outbox.create_event_type('Order-Paid');
SELECT outbox.create_event_type('order.paid', 'orders');
SELECT outbox.create_event_type(repeat('long.', 30) || 'one');
SELECT outbox.create_event_type(repeat('long.', 30) || 'two');
CREATE TYPE taken_outbox AS ENUM ();
SELECT outbox.create_event_type('taken');
CREATE TABLE "Odd ""name""; --" ();
SELECT outbox.create_event_type('odd', '"Odd ""name""; --"');
SELECT attname, atttypid::regtype, attnotnull FROM pg_attribute
WHERE attrelid = 'order_paid_outbox'::regclass AND attnum > 0 ORDER BY attnum;
SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = 'order_paid_outbox'::regclass;
SELECT * FROM outbox.event_types WHERE event_type = 'order.paid' ORDER BY outbox;

-- Repeating a call
SELECT outbox.create_event_type('order.paid');
SELECT refused($$ SELECT outbox.create_event_type('order.paid', retention => '2 days') $$);
SELECT outbox.create_event_type('order.paid', retention => '2 days', replace => true);
SELECT outbox.alter_event_type('order.paid', 'orders', purge_uncovered => true);
SELECT relation, retention, purge_uncovered FROM outbox.event_types WHERE event_type = 'order.paid' ORDER BY outbox;
SELECT outbox.alter_event_type('order.paid', 'order_paid_outbox', reset => '{retention}');
SELECT retention FROM outbox.event_types WHERE outbox = 'order_paid_outbox'::regclass;

-- Bad input leaves nothing behind
SELECT count(*) AS tables FROM pg_class WHERE relnamespace = 'shop'::regnamespace \gset
SELECT refused(format('SELECT outbox.create_event_type(%L)', name))
FROM unnest(ARRAY[NULL, '', 'a b', '.a', 'a*', 'é', E'a\n', '{po}', repeat('a', 201)]) name;
SELECT refused($$ SELECT outbox.create_event_type('x', retention => '-1 s') $$);
SELECT refused($$ SELECT outbox.create_event_type('x', purge_uncovered => NULL) $$);
SELECT refused($$ SELECT outbox.create_event_type('x', 'pg_tables') $$);
SELECT refused($$ SELECT outbox.create_event_type('x', 1) $$);
SELECT refused($$ SET search_path = ''; SELECT outbox.create_event_type('x') $$);
SELECT refused($$ SET search_path = pg_temp; SELECT outbox.create_event_type('x') $$);
SELECT refused($$ SELECT outbox.alter_event_type('order.paid', retention => '1 h') $$);
SELECT refused($$ SELECT outbox.alter_event_type('taken', reset => '{retension}') $$);
SELECT refused($$ SELECT outbox.alter_event_type('taken', retention => '1 h', reset => '{retention}') $$);
SELECT refused($$ SELECT outbox.drop_event_type('taken', 'orders') $$);
SELECT count(*) = :tables FROM pg_class WHERE relnamespace = 'shop'::regnamespace;

-- Dropping
SELECT outbox.drop_event_type('order.paid', 'orders');
SELECT to_regclass('orders_order_paid_outbox');
SELECT outbox.drop_event_type('order.paid', 'orders', if_exists => true);
BEGIN;
SELECT outbox.create_event_type('rolled.back');
SELECT outbox.emit('rolled.back', '1') IS NOT NULL;
ROLLBACK;
SELECT left(refused($$ SELECT outbox.emit('rolled.back', '1') $$), 38);

-- Everything public is described
SELECT oid::regprocedure FROM pg_proc
WHERE pronamespace = 'outbox'::regnamespace AND proname !~ '^_' AND obj_description(oid, 'pg_proc') IS NULL;
\i sql/include/finish.sql
