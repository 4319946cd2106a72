\i sql/include/start.sql
CREATE ROLE regress_keeper;
CREATE ROLE regress_writer;
CREATE ROLE regress_heir;
SELECT outbox.grant_admin('regress_keeper');
GRANT CREATE ON SCHEMA shop TO regress_keeper;
CREATE TABLE secrets (id int PRIMARY KEY);
ALTER TABLE secrets OWNER TO regress_writer;
CREATE TABLE rates (rate int);
INSERT INTO rates VALUES (2);
GRANT SELECT ON rates TO regress_keeper;
SET ROLE regress_keeper;
CREATE TABLE orders (id int PRIMARY KEY, note text);
CREATE TABLE lines (order_id int REFERENCES orders, id int, n int, PRIMARY KEY (order_id, id));
GRANT INSERT ON lines TO regress_writer;
SELECT outbox.capture_aggregate('orders', 'order', '{lines}');
CREATE VIEW events AS SELECT * FROM drain('orders_order_outbox');
INSERT INTO orders VALUES (1);

-- Writers need nothing, and row security hides nothing
ALTER TABLE lines ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY only_writers ON lines TO regress_writer USING (true);
SET ROLE regress_writer;
INSERT INTO lines VALUES (1, 1, 1);
RESET ROLE;
TABLE events;
ALTER TABLE lines DISABLE ROW LEVEL SECURITY;

-- A migration writes and alters in one transaction
BEGIN;
UPDATE lines SET n = 2;
ALTER TABLE lines ADD secret text DEFAULT 'x';
ALTER TABLE lines RENAME n TO amount;
ALTER TABLE lines RENAME order_id TO parent;
ALTER TABLE orders RENAME id TO number;
ALTER TABLE orders DROP note;
ALTER TABLE lines RENAME TO positions;
COMMIT;
BEGIN;
UPDATE positions SET amount = 3;
ALTER TABLE orders ALTER number TYPE bigint;
ALTER TABLE positions DROP CONSTRAINT lines_order_id_fkey, DROP id;
COMMIT;
ALTER SCHEMA shop RENAME TO store;
UPDATE store.positions SET amount = 4;
ALTER SCHEMA store RENAME TO shop;
TABLE events;
SELECT children FROM outbox.aggregates;

-- Another child leaves a later column private, until its own table is named anew
CREATE TABLE notes (id bigint PRIMARY KEY REFERENCES orders);
ALTER TABLE positions ADD FOREIGN KEY (parent) REFERENCES orders;
SET client_min_messages = warning;
SELECT outbox.alter_aggregate('orders', 'order', '{notes,positions}');
UPDATE positions SET amount = 4;
SELECT outbox.alter_aggregate('orders', 'order', '{}'), outbox.alter_aggregate('orders', 'order', '{positions}');
UPDATE positions SET amount = 4;
TABLE events;
DROP TABLE notes;
ALTER TABLE positions DROP CONSTRAINT positions_parent_fkey;

-- What would break it
SET client_min_messages = warning;
SELECT refused(command) FROM unnest(ARRAY[
    'ALTER TABLE positions DROP parent', 'ALTER TABLE orders DROP number', 'DROP TABLE positions',
    'ALTER TABLE positions ALTER parent TYPE text', 'CREATE TABLE heirs () INHERITS (positions)',
    'REVOKE SELECT ON positions FROM regress_keeper', 'REVOKE USAGE ON SCHEMA shop FROM PUBLIC']) command;

-- A hostile owner's query gains nothing, whoever commits
SET ROLE regress_keeper;
SELECT refused($$ SELECT outbox.capture_aggregate('orders', 'bad', '{secrets}') $$);
SELECT refused(format($$ SELECT outbox.alter_aggregate('orders', 'order', query => %L) $$, query)) FROM unnest(ARRAY[
    'SELECT to_json(id) FROM secrets WHERE id = $1', 'SELECT to_json(rolpassword || $1) FROM pg_authid',
    'SELECT to_json(pg_read_file($1::text))']) query;
CREATE FUNCTION who(amount int) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM set_config('work_mem', '1234kB', false);
    IF amount = 0 THEN
        PERFORM set_config('role', 'none', false);
    END IF;
    RETURN current_user;
END $$;
REVOKE EXECUTE ON FUNCTION who FROM PUBLIC;
SELECT outbox.alter_aggregate('orders', 'order', query => $$
    SELECT json_build_array(who(amount), amount * rate) FROM positions, rates WHERE parent = $1 $$);
RESET ROLE;
UPDATE positions SET amount = 5;
UPDATE positions SET amount = 0;
SELECT current_user = session_user, current_setting('work_mem') <> '1234kB';

-- DDL and privileges that a query needs
ALTER TABLE rates RENAME rate TO factor;
ALTER TABLE rates RENAME TO factors;
UPDATE positions SET amount = 6;
TABLE events;
SELECT query ~ 'factors.factor' FROM outbox.aggregates;
SELECT refused(command) FROM unnest(ARRAY[
    'ALTER TABLE factors DROP factor CASCADE', 'ALTER TABLE factors ALTER factor TYPE text',
    'DROP TABLE factors CASCADE', 'DROP FUNCTION who', 'REVOKE SELECT ON factors FROM regress_keeper',
    'ALTER FUNCTION who OWNER TO regress_heir', 'REASSIGN OWNED BY regress_keeper TO regress_heir']) command;
GRANT SELECT ON factors TO regress_heir;
REASSIGN OWNED BY regress_keeper TO regress_heir;
UPDATE positions SET amount = 7;
TABLE events;

-- Dropping the root takes the rest along, and what is pending
BEGIN;
UPDATE positions SET amount = 8;
DROP TABLE orders;
COMMIT;
SELECT (SELECT count(*) FROM pg_trigger WHERE tgfoid = 'outbox.capture_change'::regproc), (SELECT count(*) FROM outbox.aggregates),
       (SELECT count(*) FROM pg_proc WHERE proname LIKE 'query of %');
\i sql/include/finish.sql
DROP ROLE regress_keeper, regress_writer, regress_heir;
