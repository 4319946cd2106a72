\i sql/include/start.sql
CREATE TABLE orders (id int PRIMARY KEY, gone boolean) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF orders FOR VALUES FROM (0) TO (10);
CREATE TABLE lines (id int REFERENCES orders, n int, PRIMARY KEY (id, n)) PARTITION BY LIST (n);
CREATE TABLE first_lines PARTITION OF lines FOR VALUES IN (1);
CREATE TABLE other_lines PARTITION OF lines DEFAULT;
CREATE PROCEDURE fill() LANGUAGE sql SET session_replication_role = replica AS $$
    TRUNCATE orders, lines;
    INSERT INTO orders VALUES (1, false), (2, true), (11, false);
    INSERT INTO lines VALUES (1, 1), (1, 2), (11, 2);
$$;
SELECT outbox.capture('orders', 'order', deleted_when => 'gone'), outbox.capture('lines', 'line');
CREATE TABLE high (gone boolean, id int NOT NULL);
ALTER TABLE orders ATTACH PARTITION high DEFAULT;
CREATE VIEW events AS SELECT * FROM drain('orders_order_outbox') UNION ALL SELECT * FROM drain('lines_line_outbox');

-- A delete for each row: of partitions alone, of what CASCADE reaches, and whatever the role can see
CALL fill();
TRUNCATE first_lines;
TABLE events;
CREATE ROLE regress_cleaner;
GRANT TRUNCATE ON orders TO regress_cleaner;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
SET ROLE regress_cleaner;
SELECT refused('TRUNCATE orders CASCADE'), refused('TRUNCATE low');
RESET ROLE;
GRANT TRUNCATE ON lines, first_lines, other_lines TO regress_cleaner;
SET ROLE regress_cleaner;
SET client_min_messages = warning;
TRUNCATE orders CASCADE;
RESET ROLE;
TABLE events;

-- What the command's own triggers write
CALL fill();
CREATE FUNCTION add_line() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO lines VALUES (1, tg_argv[0]::int);
    RETURN NULL;
END $$;
CREATE TRIGGER early BEFORE TRUNCATE ON other_lines EXECUTE FUNCTION add_line(3);
CREATE TRIGGER late AFTER TRUNCATE ON other_lines EXECUTE FUNCTION add_line(4);
TRUNCATE other_lines;
TABLE events;
BEGIN;
TRUNCATE other_lines;
TRUNCATE other_lines;
ROLLBACK;
BEGIN;
TRUNCATE other_lines;
SAVEPOINT again;
TRUNCATE other_lines;
COMMIT;
SELECT op, key FROM events;
DROP FUNCTION add_line CASCADE;

-- The events outlast a command that empties their outbox too
CALL fill();
TRUNCATE first_lines, lines_line_outbox;
TABLE events;

-- A savepoint takes them back, and a second TRUNCATE has only the rows since the first
BEGIN;
SAVEPOINT undone;
TRUNCATE lines;
ROLLBACK TO undone;
TRUNCATE lines;
INSERT INTO lines VALUES (1, 5);
TRUNCATE lines;
COMMIT;
TABLE events;

-- One event, or none
SELECT outbox.alter_capture('lines', 'line', on_truncate => 'event');
SELECT outbox.capture('orders', 'order', deleted_when => 'gone', replace => true, on_truncate => 'ignore');
CALL fill();
TRUNCATE first_lines;
TRUNCATE orders, lines, other_lines;
TABLE events;
SELECT event_type, on_truncate FROM outbox.captures ORDER BY 1;
SELECT outbox.alter_capture('lines', 'line', reset => '{on_truncate}');
SELECT outbox.capture('lines', 'line', on_truncate => 'delete');
SELECT refused($$ SELECT outbox.capture('lines', 'line', on_truncate => 'event') $$);
SELECT refused($$ SELECT outbox.capture('lines', 'bad', on_truncate => 'evnt') $$);
SELECT refused($$ SELECT outbox.capture('lines', 'bad', '{insert}', on_truncate => 'delete') $$);

-- Triggers stay as they were enabled, and a disabled one adds nothing
ALTER TABLE lines ENABLE ALWAYS TRIGGER "!outbox:line";
ALTER TABLE other_lines DISABLE TRIGGER "!outbox:line";
SELECT outbox.alter_capture('lines', 'line', '{delete}');
SELECT tgrelid::regclass, tgenabled FROM pg_trigger WHERE tgname = '!outbox:line' ORDER BY tgrelid;
CALL fill();
TRUNCATE lines;
TABLE events;
SELECT outbox.drop_capture('lines', 'line'), outbox.drop_capture('orders', 'order');

-- Aggregates
SELECT outbox.capture_aggregate('orders', 'order', '{lines}', deleted_when => 'gone');
CALL fill();
TRUNCATE first_lines;
TABLE events;
BEGIN;
TRUNCATE orders CASCADE;
INSERT INTO orders VALUES (1, false), (3, false);
COMMIT;
TABLE events;
SELECT outbox.alter_aggregate('orders', 'order', on_truncate => 'event');
CALL fill();
TRUNCATE lines;
BEGIN;
UPDATE orders SET gone = false;
TRUNCATE orders, lines;
INSERT INTO orders VALUES (2, false);
COMMIT;
TABLE events;
SELECT outbox.alter_aggregate('orders', 'order', on_truncate => 'ignore');
CALL fill();
TRUNCATE lines;
TABLE events;

-- Too many rows
CREATE UNLOGGED TABLE large AS SELECT FROM generate_series(0, 1000000);
SELECT outbox.capture('large', 'large', key_columns => '{}');
SELECT refused('TRUNCATE large');
SELECT outbox.alter_capture('large', 'large', on_truncate => 'event');
TRUNCATE large;
SELECT * FROM drain('large_large_outbox');
\i sql/include/finish.sql
DROP ROLE regress_cleaner;
