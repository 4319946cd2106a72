\i sql/include/start.sql
CREATE TABLE t (id int PRIMARY KEY, a text DEFAULT 'first');
CREATE TABLE parts (t_id int PRIMARY KEY REFERENCES t, a text DEFAULT 'first');
SELECT outbox.capture('t', 'listed', '{insert}', '{id,a}'), outbox.capture('t', 'default', '{insert}');
SELECT outbox.capture_aggregate('t', 'whole', '{parts}', operations => '{insert}');
CREATE FUNCTION after(migration text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format(migration, 't');
    EXECUTE format(migration, 'parts');
    INSERT INTO t SELECT count(*) FROM t;
    INSERT INTO parts SELECT count(*) FROM parts;
END $$;
CREATE VIEW events AS
    SELECT event_type, payload FROM outbox.event_types, drain(outbox) ORDER BY event_type;

-- A column that replaces a published one takes its place, in any order of the steps
SELECT after($$ ALTER TABLE %1$I ADD b text DEFAULT 'second'; ALTER TABLE %1$I DROP a $$);
TABLE events;
SELECT after($$ ALTER TABLE %1$I RENAME b TO a $$);
TABLE events;
SELECT after($$ ALTER TABLE %1$I ADD b text DEFAULT 'third'; ALTER TABLE %1$I RENAME a TO former;
                ALTER TABLE %1$I RENAME b TO a $$);
TABLE events;
SELECT after($$ ALTER TABLE %1$I DROP former; ALTER TABLE %1$I RENAME a TO former;
                ALTER TABLE %1$I ADD a text DEFAULT 'fourth'; ALTER TABLE %1$I DROP former $$);
TABLE events;
SELECT after($$ ALTER TABLE %1$I RENAME a TO c; ALTER TABLE %1$I ADD b text DEFAULT 'fifth';
                ALTER TABLE %1$I DROP c; ALTER TABLE %1$I RENAME b TO c $$);
TABLE events;

-- One that is added later stays private, unless its name is listed
SELECT after($$ ALTER TABLE %1$I DROP c, ADD d text DEFAULT 'private'; ALTER TABLE %1$I RENAME d TO e;
                ALTER TABLE %1$I ADD a text DEFAULT 'sixth' $$);
TABLE events;

-- While the former column lives on under another name, somebody must decide
CREATE TABLE u (id int PRIMARY KEY, a text, b text);
SELECT outbox.capture('u', 'u', '{insert}');
BEGIN;
ALTER TABLE u RENAME a TO old_a;
ALTER TABLE u ADD a text;
COMMIT;
ALTER TABLE u RENAME b TO old_b;
ALTER TABLE u ADD b text DEFAULT 'private';
SELECT outbox.dismiss('u');
ALTER TABLE u RENAME a TO c;
ALTER TABLE u RENAME c TO old_c;
ALTER TABLE u ADD c text DEFAULT 'published';
SELECT problem, message, fix FROM outbox.diagnose() WHERE problem = 'column_replaced';
ALTER TABLE u DROP old_b, DROP old_c;
SELECT count(*) FROM outbox.diagnose() WHERE problem = 'column_replaced';
INSERT INTO u VALUES (1);
SELECT * FROM drain('u_u_outbox');

-- Predicates and queries outlive a change of type that they fit
CREATE TABLE orders (id int PRIMARY KEY, state varchar(3), total int) PARTITION BY HASH (id);
CREATE TABLE orders0 PARTITION OF orders FOR VALUES WITH (MODULUS 1, REMAINDER 0);
SELECT outbox.capture('orders', 'order', condition => $$ state <> 'new' AND total > 0.1::float8 $$,
                      update_when => 'OLD.state <> NEW.state', deleted_when => $$ state = 'cancelled' $$);
SELECT outbox.capture_aggregate('orders', 'sum', query => 'SELECT json_build_array(state, total) FROM orders WHERE id = $1');
SELECT outbox.create_publisher('p', 'state', 'SELECT state AS key, to_json(total) AS payload FROM orders', '2999-01-01', '1 day');
BEGIN;
INSERT INTO orders VALUES (1, 'old', 1);
SELECT outbox.backfill('orders', 'order', $$ state = 'x' $$), outbox.pause_backfill('orders', 'order');
ALTER TABLE orders ALTER state TYPE varchar(20), ALTER total TYPE bigint;
INSERT INTO orders VALUES (2, 'new', 1), (3, 'shipped', 5000000000);
UPDATE orders SET total = 2 WHERE id = 1;
UPDATE orders SET state = 'cancelled' WHERE id = 3;
COMMIT;
SELECT * FROM drain('orders_order_outbox');
SELECT * FROM drain('orders_sum_outbox') ORDER BY key, op;
SELECT count(*) FROM pg_proc WHERE proname LIKE 'query of %';
SELECT refused($$ ALTER TABLE orders ALTER total TYPE text $$);
SELECT refused($$ ALTER TABLE orders ALTER state TYPE text, ALTER total TYPE text $$) LIKE '2BP01 %';
SELECT refused($$ ALTER TABLE orders ALTER state TYPE text, DROP total $$) LIKE '2BP01 %';
CREATE FUNCTION is_small(total bigint) RETURNS boolean RETURN total < 5;
SELECT outbox.capture('orders', 'small', condition => 'is_small(total)');
SELECT refused($$ ALTER TABLE orders ALTER total TYPE numeric $$);
SELECT condition, update_when, deleted_when FROM outbox.captures WHERE event_type = 'order';
SELECT outbox.drop_publisher('p');

-- A table's owner cannot have another role's query parsed again
CREATE ROLE regress_owner;
CREATE TABLE rates (rate int, unit varchar(3));
ALTER TABLE rates OWNER TO regress_owner;
SELECT outbox.capture('rates', 'rate', condition => $$ unit <> '' $$);
SELECT outbox.create_publisher('p', 'state', 'SELECT rate AS key, ''1'' AS payload FROM rates', '2999-01-01', '1 day');
SET ROLE regress_owner;
ALTER TABLE rates ALTER unit TYPE varchar(9);
SELECT refused($$ ALTER TABLE rates ALTER rate TYPE bigint $$);
RESET ROLE;
ALTER TABLE rates ALTER rate TYPE bigint;
SELECT outbox.drop_publisher('p');
DROP OWNED BY regress_owner;
DROP ROLE regress_owner;
\i sql/include/finish.sql
