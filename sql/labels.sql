CREATE ROLE regress_admin;
CREATE ROLE regress_clerk;
\i sql/include/start.sql
\set VERBOSITY terse
GRANT CREATE ON SCHEMA shop TO PUBLIC;
SELECT outbox.grant_admin('regress_admin');
CREATE FUNCTION label_of(labelled regclass) RETURNS jsonb LANGUAGE sql AS $$
    SELECT label::jsonb FROM pg_seclabel WHERE objoid = labelled
$$;
CREATE FUNCTION relabel(labelled regclass, label jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SECURITY LABEL FOR pg_outbox ON TABLE %s IS %L', labelled, label);
END $$;
CREATE TABLE secrets (id int PRIMARY KEY);
SELECT outbox.create_event_type('taken');
SET ROLE regress_admin;
CREATE TABLE orders (id int PRIMARY KEY);
CREATE TABLE lines (id int PRIMARY KEY REFERENCES orders);
CREATE TABLE stock (id int PRIMARY KEY);
SELECT outbox.capture_aggregate('orders', 'order', '{lines}'), outbox.register_cdc('stock', 'stock');
CREATE TABLE spare (LIKE orders_order_outbox INCLUDING ALL);
SELECT label_of('orders_order_outbox') AS genuine \gset

-- An outbox's label cannot be changed, and follows its tables
SELECT relabel('orders_order_outbox', NULL), relabel('stock', :'genuine');
SELECT label_of('orders_order_outbox') = :'genuine', label_of('stock') -> 'outbox' -> 'cdc';
ALTER TABLE lines RENAME TO positions;
SELECT label_of('orders_order_outbox') #>> '{children,0,child}';
ALTER TABLE positions RENAME TO lines;
SELECT outbox.drop_aggregate('orders', 'order'), outbox.drop_event_type('order');
SELECT refused($$ SECURITY LABEL FOR pg_outbox ON COLUMN stock.id IS '{}' $$);

-- A label declares only what its author could
SELECT relabel('spare', jsonb_set(:'genuine', path, value))
FROM (VALUES ('{outbox,source}'::text[], '"shop.secrets"'::jsonb), ('{children,0,child}', '"shop.secrets"'),
             ('{outbox,event_type}', '"taken"')) changes (path, value);
SET ROLE regress_clerk;
CREATE TABLE own (id int PRIMARY KEY);
SELECT relabel('own', label_of('stock'));
SELECT label_of('spare'), label_of('own');

-- One that waits counts for no more when a superuser restores it
SET ROLE regress_admin;
SELECT relabel('spare', jsonb_set(:'genuine', '{children,0,child}', '"shop.later"'));
SELECT label_of('spare') -> 'author';
RESET ROLE;
CREATE TABLE later (id int PRIMARY KEY);
CREATE TRIGGER "!outbox::keep_deleted" AFTER DELETE ON spare FOR EACH ROW EXECUTE FUNCTION outbox.keep_deleted_row();
SELECT label_of('spare');
SELECT problem, object FROM outbox.diagnose() WHERE severity = 'error' AND problem ~ 'trigger';

-- What no creating function would store is refused
SET ROLE regress_admin;
SELECT refused($$ SECURITY LABEL FOR pg_outbox ON TABLE spare IS 'secret' $$);
SELECT path, value, left(refused(format('SELECT relabel(''spare'', %L)', jsonb_set(:'genuine', path::text[], value::jsonb))), 5)
FROM (VALUES ('{outbox}', '[]'), ('{outbox,cdc}', 'true'), ('{outbox,generated}', 'false'),
             ('{outbox,order_column}', '"id"'), ('{outbox,renamed_columns}', '["id"]'), ('{outbox,source}', '"a.b.c.d"'),
             ('{outbox,event_type}', '"no name"'), ('{outbox,retention}', '"-1 day"'),
             ('{capture}', 'null'), ('{capture,predicates}', '"{NULL}"'), ('{capture,payload_names}', '[]'),
             ('{capture,key_columns}', '["nothing"]'), ('{capture,trigger_name}', '"audit"'),
             ('{capture,query}', '"_admin_privilege"'), ('{capture,aggregate}', 'false'),
             ('{capture,arguments}', '1'), ('{capture,arguments,children}', '1'), ('{capture,dropped_members}', '[1]'),
             ('{children,0,link_columns}', '"{{id}}"'), ('{children,0,parent}', '"shop.lines"'),
             ('{children,0,child}', '"shop.spare"')) changes (path, value);

-- The genuine one is adopted
SELECT relabel('spare', :'genuine');
SELECT relation, event_type, outbox, children FROM outbox.aggregates;
RESET ROLE;

-- Without the extension there are no labels
SET client_min_messages = warning;
DROP EXTENSION pg_outbox CASCADE;
SELECT count(*) FROM pg_seclabel;
SELECT left(refused(format('SELECT relabel(''own'', %L)', :'genuine')), 5);
DROP OWNED BY regress_admin, regress_clerk;
DROP ROLE regress_admin, regress_clerk;
CREATE EXTENSION pg_outbox;
\i sql/include/finish.sql
