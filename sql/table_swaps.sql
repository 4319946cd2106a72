\i sql/include/start.sql
CREATE VIEW problems AS SELECT problem, object, message, fix FROM outbox.diagnose() WHERE problem LIKE '%replaced';
CREATE PROCEDURE swap(name text) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('CREATE TABLE copy (LIKE %1$I INCLUDING ALL); ALTER TABLE %1$I RENAME TO former; '
                   'ALTER TABLE copy RENAME TO %1$I', name);
END $$;
CREATE TABLE orders (id int PRIMARY KEY, total int);
CREATE TABLE lines (order_id int PRIMARY KEY REFERENCES orders);
CREATE TABLE notes (id int PRIMARY KEY, body text);
CREATE TABLE mail (id int, payload jsonb);
CREATE TABLE stock (id int PRIMARY KEY);
CREATE TABLE rates (rate int);
SELECT outbox.capture('notes', 'note', condition => 'body <> ''''');
SELECT outbox.capture_aggregate('orders', 'order', '{lines}');
SELECT outbox.register_table('mail'), outbox.register_cdc('stock', 'stock');
SELECT outbox.create_publisher('p', 'rate', 'SELECT rate AS key, ''1'' AS payload FROM rates', '2999-01-01', '1 day');
ALTER TABLE notes ADD private text;

-- In one transaction, a swap is refused
CALL swap('notes');
CALL swap('orders');
CALL swap('lines');
CALL swap('mail');
CALL swap('stock');
CALL swap('rates');
BEGIN;
SET CONSTRAINTS ALL IMMEDIATE;
DROP TABLE stock;
CREATE TABLE stock (id int PRIMARY KEY);
COMMIT;
BEGIN;
ALTER SCHEMA shop RENAME TO former;
CREATE SCHEMA shop CREATE TABLE stock (id int);
COMMIT;

-- Unless it says what becomes of the new table
BEGIN;
CALL swap('notes');
DROP TABLE former;
SELECT fix FROM problems \gexec
COMMIT;
INSERT INTO notes VALUES (1, 'a', 'hidden'), (2, '', 'hidden');
SELECT * FROM drain('notes_note_outbox') WHERE op <> 'snapshot';
BEGIN;
CALL swap('mail');
DROP TABLE former;
SELECT outbox.dismiss('mail');
COMMIT;
SELECT outbox.register_table('mail');

-- A view under the former name, a rename back and a rolled-back swap are none
BEGIN;
ALTER TABLE stock RENAME TO goods;
CREATE VIEW stock AS TABLE goods;
SAVEPOINT attempt;
CALL swap('mail');
ROLLBACK TO attempt;
COMMIT;
DROP VIEW stock;
ALTER TABLE goods RENAME TO stock;
TABLE problems;

-- Across transactions it is a problem until someone decides
ALTER TABLE rates RENAME TO old_rates;
CREATE TABLE rates (rate int);
DROP TABLE stock;
CREATE TABLE stock (id int PRIMARY KEY);
ALTER TABLE lines RENAME TO old_lines;
CREATE TABLE lines (order_id int PRIMARY KEY REFERENCES orders);
SELECT problem, message FROM problems;
SELECT fix FROM problems \gexec
SELECT outbox.unregister('stock');
TABLE problems;

-- The same for a column that is used for more than the payload
BEGIN;
ALTER TABLE mail RENAME payload TO old_payload;
ALTER TABLE mail ADD payload json;
COMMIT;
ALTER TABLE notes RENAME body TO old_body;
ALTER TABLE notes ADD body text;
ALTER TABLE notes RENAME id TO old_id;
ALTER TABLE notes ADD id bigint;
SELECT problem, message FROM problems;
SELECT fix FROM problems \gexec
ALTER TABLE notes DROP old_body, DROP old_id;
SELECT columns, key_columns, condition FROM outbox.captures;
TABLE problems;
SELECT outbox.drop_publisher('p');
\i sql/include/finish.sql
