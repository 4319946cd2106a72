\i sql/include/start.sql
CREATE TABLE orders (gone int, id int PRIMARY KEY, is_active boolean DEFAULT true);
ALTER TABLE orders DROP gone;
CREATE TABLE lines (order_id int REFERENCES orders ON DELETE CASCADE ON UPDATE CASCADE, id int PRIMARY KEY, n int);
CREATE TABLE options (line_id bigint REFERENCES lines ON DELETE CASCADE, name text, PRIMARY KEY (line_id, name));
SELECT outbox.capture_aggregate('orders', 'order', '{options,lines}', deleted_when => 'NOT is_active');
SELECT outbox.capture_aggregate('orders', 'order', '{options,lines}', deleted_when => 'NOT is_active');
SELECT * FROM outbox.aggregates;
CREATE VIEW events AS SELECT * FROM drain('orders_order_outbox');

-- The order story
BEGIN;
INSERT INTO orders VALUES (7);
INSERT INTO lines VALUES (7, 2, 1), (7, 1, 1);
COMMIT;
BEGIN;
DELETE FROM lines WHERE id = 1;
UPDATE lines SET n = 5;
COMMIT;
UPDATE orders SET is_active = false;
UPDATE lines SET n = 6;
UPDATE orders SET is_active = true;
TABLE events;

-- Grandchildren, a child that moves, a key that changes, and a cascading delete
INSERT INTO orders VALUES (8);
INSERT INTO options VALUES (2, 'red');
UPDATE lines SET order_id = 8;
UPDATE orders SET id = 9 WHERE id = 8;
DELETE FROM orders WHERE id = 9;
INSERT INTO lines VALUES (NULL, 3);
TABLE events;

-- The net effect of a transaction
BEGIN; INSERT INTO orders VALUES (1); UPDATE orders SET id = id WHERE id = 1; COMMIT;
BEGIN; INSERT INTO orders VALUES (2); DELETE FROM orders WHERE id = 2; COMMIT;
BEGIN; DELETE FROM orders WHERE id = 1; INSERT INTO orders VALUES (1); COMMIT;
BEGIN; UPDATE orders SET is_active = false WHERE id = 1; DELETE FROM orders WHERE id = 1; COMMIT;
BEGIN; INSERT INTO orders VALUES (3, false); COMMIT;
DELETE FROM orders WHERE id = 3;
TABLE events;

-- Savepoints, also once the changes are in a file; procedures; deferred triggers; two-phase commit
BEGIN;
INSERT INTO orders VALUES (10);
SAVEPOINT a;
SAVEPOINT b;
DELETE FROM orders WHERE id = 7;
RELEASE b;
INSERT INTO orders SELECT generate_series(100, 20000);
ROLLBACK TO a;
INSERT INTO lines VALUES (10, 10);
COMMIT;
BEGIN; UPDATE orders SET id = id; ROLLBACK;
DO $$ BEGIN INSERT INTO orders VALUES (11); COMMIT; INSERT INTO orders VALUES (12); ROLLBACK; END $$;
CREATE FUNCTION add_line() RETURNS trigger LANGUAGE plpgsql AS
    $$ BEGIN INSERT INTO lines VALUES (NEW.id, NEW.id); RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER late AFTER INSERT ON orders INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION add_line();
BEGIN; INSERT INTO orders VALUES (13); PREPARE TRANSACTION 'order';
TABLE events;
COMMIT PREPARED 'order';
BEGIN; INSERT INTO orders VALUES (14); PREPARE TRANSACTION 'order';
ROLLBACK PREPARED 'order';
TABLE events;
DROP TRIGGER late ON orders;

-- operations and condition; altering sends what is pending, which a rollback takes back
BEGIN;
DELETE FROM orders WHERE id = 13;
SAVEPOINT a;
SELECT outbox.drop_aggregate('orders', 'order');
ROLLBACK TO a;
SELECT outbox.alter_aggregate('orders', 'order', operations => '{insert,delete}', condition => 'id < 20');
INSERT INTO orders VALUES (19), (20);
UPDATE lines SET n = 0;
COMMIT;
DELETE FROM orders WHERE id >= 19;
TABLE events;
SELECT * FROM outbox._emit_snapshot('orders', 'order', 'SELECT * FROM shop.orders WHERE id >= 10');
TABLE events;

-- A query
SELECT outbox.alter_aggregate('orders', 'order', reset => '{operations,condition}', query => $$
    SELECT jsonb_build_object('lines', (SELECT sum(n) FROM lines WHERE order_id = o.id), 'at', to_timestamp(0))
    FROM orders o WHERE id = $1 AND is_active $$);
UPDATE lines SET n = 4 WHERE order_id = 10;
UPDATE orders SET is_active = false WHERE id = 10;
TABLE events;
SELECT outbox.alter_aggregate('orders', 'order', query => 'SELECT to_json(n) FROM generate_series(1, $1) n');
UPDATE orders SET id = id WHERE id = 7;

-- Composite keys in another order, a unique key, partitions, and keys that change places
CREATE TABLE carts (region text, id numeric, code text, PRIMARY KEY (region, id) DEFERRABLE, UNIQUE (id, region),
                    UNIQUE (code, region)) PARTITION BY LIST (region);
CREATE TABLE carts_north PARTITION OF carts FOR VALUES IN ('n');
CREATE TABLE items (id numeric, region text, n int PRIMARY KEY,
                    FOREIGN KEY (id, region) REFERENCES carts (id, region) ON UPDATE CASCADE) PARTITION BY RANGE (n);
CREATE TABLE items_low PARTITION OF items FOR VALUES FROM (0) TO (10);
CREATE TABLE notes (code varchar(9), region text, FOREIGN KEY (code, region) REFERENCES carts (code, region));
SET client_min_messages = warning;
SELECT outbox.capture_aggregate('carts', 'cart.{op}', '{items,notes}', columns => '{code}');
RESET client_min_messages;
CREATE TABLE carts_south (code text, id numeric NOT NULL, region text NOT NULL);
ALTER TABLE carts ATTACH PARTITION carts_south DEFAULT;
CREATE TABLE items_high (n int NOT NULL, region text, id numeric);
ALTER TABLE items ATTACH PARTITION items_high DEFAULT;
BEGIN; INSERT INTO carts VALUES ('n', 1.0, 'a'), ('s', 1, 'b'); INSERT INTO items VALUES (1.00, 'n', 1); COMMIT;
UPDATE items SET n = 11;
INSERT INTO notes VALUES ('b', 's');
UPDATE carts SET region = 'w' WHERE code = 'a';
SELECT * FROM drain('carts_cart_op_outbox');
TRUNCATE items_high;
TRUNCATE notes;
SELECT * FROM drain('carts_cart_op_outbox');

-- Bad input
CREATE TABLE keyless (id int);
CREATE TABLE transfers (id int PRIMARY KEY, source int REFERENCES orders, target int REFERENCES orders);
CREATE TABLE is_active (id int PRIMARY KEY REFERENCES orders);
CREATE TABLE hen (id int PRIMARY KEY, egg_id int);
CREATE TABLE egg (id int PRIMARY KEY REFERENCES hen);
ALTER TABLE hen ADD FOREIGN KEY (egg_id) REFERENCES egg;
SET client_min_messages = warning;
SELECT refused($$ SELECT outbox.capture_aggregate('keyless', 'bad') $$);
SELECT refused(format($$ SELECT outbox.capture_aggregate('orders', 'bad', %L) $$, children)) FROM unnest(ARRAY[
    '{missing}', '{NULL}', '{events}', '{options}', '{transfers}', '{transfers(id)}', '{transfers(sourc)}',
    '{orders}', '{lines,lines}', '{is_active}', '{hen,egg}']) children;
SELECT split_part(refused(format($$ SELECT outbox.capture_aggregate('orders', 'bad', query => %L) $$, query)), E'\n', 1)
FROM unnest(ARRAY[
    'SELECT $1 AS id, 2 AS n', 'SELECT to_json(1)', 'SELECT to_json($2)', 'DELETE FROM lines', 'SELECT 1; SELECT 2',
    'SELECT to_json($1) FROM lines FOR UPDATE', 'SELECT to_json($1) FROM missing']) query;
SELECT refused($$ SELECT outbox.capture_aggregate('orders', 'order') $$) ~ '^42710 aggregate .* with children';
SELECT refused($$ SELECT outbox.capture('orders', 'order') $$);
SELECT outbox.capture_aggregate('orders', 'sent', '{transfers(source)}');
SELECT outbox.drop_aggregate('orders', 'sent');
SELECT count(*) FROM pg_trigger WHERE tgrelid = 'transfers'::regclass AND NOT tgisinternal;
\i sql/include/finish.sql
