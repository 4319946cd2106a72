\i sql/include/start.sql
CREATE ROLE regress_owner;
CREATE ROLE regress_other;
SELECT outbox.grant_admin('regress_owner'), outbox.grant_admin('regress_other');
GRANT CREATE ON SCHEMA shop TO regress_owner, regress_other;
ALTER DEFAULT PRIVILEGES FOR ROLE regress_owner GRANT ALL ON TABLES TO regress_other;
SET ROLE regress_other;
CREATE FUNCTION theirs() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE NOTICE 'runs as %', current_user; RETURN NULL; END $$;
SET ROLE regress_owner;
CREATE FUNCTION ours() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NULL; END $$;
CREATE TABLE orders (id int PRIMARY KEY) PARTITION BY LIST (id);
CREATE TABLE orders1 PARTITION OF orders DEFAULT;
CREATE TABLE events (id int PRIMARY KEY, payload json, at timestamptz) PARTITION BY LIST (id);
CREATE TABLE events1 PARTITION OF events FOR VALUES IN (1);
CREATE TABLE events2 (LIKE events);
SELECT outbox.capture('orders', 'order.{op}', condition => 'id > 0');

-- The TRIGGER privilege is not enough on an outbox
GRANT TRIGGER ON orders_order_op_outbox TO regress_other;
SET ROLE regress_other;
CREATE TRIGGER early AFTER DELETE ON events1 EXECUTE FUNCTION theirs();
CREATE TRIGGER early AFTER DELETE ON events2 FOR EACH ROW WHEN (OLD.id > 0) EXECUTE FUNCTION ours();
SET ROLE regress_owner;
SELECT outbox.register_table('events', time_column => 'at');
SET ROLE regress_other;
SELECT refused(format('CREATE %s TRIGGER late AFTER INSERT ON %s FOR EACH ROW EXECUTE FUNCTION theirs()', kind, name))
FROM (VALUES ('', 'orders_order_op_outbox'), ('CONSTRAINT', 'events'), ('OR REPLACE', 'events1')) attempts (kind, name);
INSERT INTO orders VALUES (1);

-- Nor does retention fire what was there before, or reach another role's table
SET ROLE regress_owner;
SELECT refused($$ SELECT outbox.alter_table('events', retention => '1 day') $$);
DROP TRIGGER early ON events1;
SELECT outbox.alter_table('events', retention => '1 day');
SELECT refused($$ ALTER TABLE events ATTACH PARTITION events2 FOR VALUES IN (2) $$);
CREATE TRIGGER own AFTER DELETE ON events FOR EACH ROW EXECUTE FUNCTION ours();
CREATE TABLE attempts (event int REFERENCES events ON DELETE CASCADE);
SET ROLE regress_other;
SELECT refused($$ CREATE TABLE followers (event int REFERENCES events1 ON DELETE CASCADE) $$);
RESET ROLE;
DROP TABLE attempts;
SELECT refused($$ CREATE TABLE events3 PARTITION OF events FOR VALUES IN (3) $$);

-- Only the owner replaces a capture's triggers
SET ROLE regress_other;
SELECT refused(format('CREATE OR REPLACE TRIGGER %I AFTER UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION theirs()', tgname))
FROM pg_trigger WHERE tgrelid = 'orders'::regclass AND tgname !~ 'truncate' ORDER BY tgname;
SELECT refused($$ CREATE TRIGGER "!outbox:next" AFTER UPDATE ON orders1 EXECUTE FUNCTION theirs() $$);
CREATE TRIGGER audit AFTER DELETE ON orders EXECUTE FUNCTION theirs();

-- Another role's event type does not get in the way of emit
CREATE TABLE rival (id int PRIMARY KEY);
SELECT refused($$ SELECT outbox.create_event_type('order.created', 'rival') $$);
SELECT refused($$ SELECT outbox.capture('rival', 'order.{op}') $$);
RESET ROLE;
SELECT outbox.create_event_type('order.created', 'rival');
SELECT refused($$ SELECT outbox.emit('order.created', '1') $$);
SET ROLE regress_owner;
SELECT outbox.emit('order.created', '2') IS NOT NULL;
SELECT * FROM drain('orders_order_op_outbox');

-- Changes of owner and row security that would fail every write
CREATE FUNCTION private(int) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN RETURN true; END $$;
REVOKE EXECUTE ON FUNCTION private FROM PUBLIC;
SELECT outbox.alter_capture('orders', 'order.{op}', condition => 'private(id)');
RESET ROLE;
SELECT refused($$ ALTER TABLE orders OWNER TO regress_other $$);
GRANT EXECUTE ON FUNCTION private TO regress_other;
ALTER TABLE orders OWNER TO regress_other;
SELECT refused($$ ALTER TABLE orders_order_op_outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY $$);
ALTER TABLE rival_order_created_outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
SELECT refused($$ SELECT outbox.capture('rival', 'order.created') $$);
INSERT INTO orders VALUES (3);
SELECT * FROM drain('orders_order_op_outbox');

-- A capture fires before the application's triggers, whose changes are later events
CREATE TABLE notes (id int PRIMARY KEY, version int);
CREATE FUNCTION revise() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE notes SET version = 2 WHERE id = NEW.id;
    RETURN NULL;
END $$;
CREATE TRIGGER "After_insert" AFTER INSERT ON notes FOR EACH ROW EXECUTE FUNCTION revise();
SELECT outbox.capture('notes', repeat('n', 43), deleted_when => 'version = 0') AS notes_outbox \gset
INSERT INTO notes VALUES (1, 1);
SELECT * FROM drain(:'notes_outbox');

SET client_min_messages = warning;
DROP OWNED BY regress_other CASCADE;
DROP OWNED BY regress_owner CASCADE;
DROP ROLE regress_owner, regress_other;
\i sql/include/finish.sql
