\i sql/include/start.sql
CREATE ROLE regress_keeper;
SELECT outbox.grant_admin('regress_keeper');
GRANT CREATE ON SCHEMA shop TO regress_keeper;
SELECT outbox.create_event_type('private');
SET ROLE regress_keeper;
CREATE TABLE orders (id int PRIMARY KEY, items int, deleted boolean DEFAULT false);
SELECT outbox.create_event_type('item.{op}');

-- Zero, one or many messages, to the capture's own event type or to another
CREATE FUNCTION split(change jsonb) RETURNS SETOF outbox.message LANGUAGE plpgsql AS $$
BEGIN
    IF change -> 'after' -> 'items' <> '0' OR change ->> 'op' = 'delete' THEN
        RETURN NEXT (NULL, NULL, change #- '{source,txId}', NULL)::outbox.message;
    END IF;
    RETURN QUERY SELECT 'item.updated', 'item ' || n, to_jsonb(timestamptz '2024-01-01 00:00Z'), '{"h": 1}'::jsonb
                 FROM generate_series(1, (change -> 'after' ->> 'items')::int) n;
END $$;
SELECT outbox.capture('orders', 'order', columns => '{id,items}', deleted_when => 'deleted', transform => 'split');
SELECT transform FROM outbox.captures;
SET TimeZone = 'Asia/Tokyo';
INSERT INTO orders VALUES (1, 0), (2, 2);
UPDATE orders SET deleted = true, items = 0 WHERE id = 2;
DELETE FROM orders;
SELECT * FROM drain('orders_order_outbox');
SELECT headers FROM item_op_outbox;
SELECT * FROM drain('item_op_outbox');

-- A function that returns no set; it runs as the owner whoever writes, and gains nothing
CREATE FUNCTION route(change jsonb) RETURNS outbox.message LANGUAGE plpgsql AS $$
BEGIN
    CASE change -> 'after' ->> 'items'
        WHEN '0' THEN RETURN NULL;
        WHEN '1' THEN RETURN ('order'::text, current_user::text, NULL::jsonb, NULL::jsonb);
        WHEN '2' THEN RETURN ('private'::text, NULL::text, NULL::jsonb, NULL::jsonb);
        WHEN '3' THEN RETURN ('ordre'::text, NULL::text, NULL::jsonb, NULL::jsonb);
        WHEN '4' THEN RETURN (NULL::text, NULL::text, NULL::jsonb, '[]'::jsonb);
        WHEN '5' THEN RESET ROLE;
        WHEN '6' THEN CREATE TEMP TABLE orders ();
    END CASE;
END $$;
SELECT outbox.alter_capture('orders', 'order', transform => 'route(jsonb)');
RESET ROLE;
INSERT INTO orders VALUES (0, 0), (1, 1);
SELECT * FROM drain('orders_order_outbox');
SELECT refused(format('INSERT INTO orders VALUES (%1$s, %1$s)', n)) FROM generate_series(2, 6) n;

-- Bad transforms
CREATE FUNCTION takes_text(text) RETURNS outbox.message RETURN NULL::outbox.message;
CREATE FUNCTION gives_json(jsonb) RETURNS SETOF jsonb LANGUAGE sql AS 'SELECT $1';
CREATE FUNCTION forbidden(jsonb) RETURNS outbox.message RETURN NULL::outbox.message;
REVOKE EXECUTE ON FUNCTION forbidden FROM PUBLIC;
SELECT refused(format($$ SELECT outbox.alter_capture('orders', 'order', transform => %L) $$, name))
FROM unnest('{missing,takes_text,gives_json,forbidden}'::text[]) name;
SELECT refused($$ SELECT outbox.alter_capture('orders', 'order', include_before => true) $$);

-- What would break it
ALTER FUNCTION route RENAME TO router;
SELECT transform FROM outbox.captures;
SELECT refused($$ DROP FUNCTION router CASCADE $$);
SELECT refused($$ REVOKE EXECUTE ON FUNCTION router FROM PUBLIC, regress_keeper $$);
SELECT outbox.alter_capture('orders', 'order', reset => '{transform}');
DROP FUNCTION router;

-- include_before, and an update of the key
SELECT outbox.alter_capture('orders', 'order', include_before => true);
UPDATE orders SET items = 5 WHERE id = 1;
UPDATE orders SET id = 2 WHERE id = 1;
UPDATE orders SET deleted = true WHERE id = 2;
ALTER TABLE orders_order_outbox ADD extra int;
UPDATE orders SET items = 6 WHERE id = 0;
SELECT op, key, payload, payload_before FROM orders_order_outbox ORDER BY seq;
SELECT refused($$ ALTER TABLE orders_order_outbox DROP payload_before $$);
SELECT refused($$ ALTER TABLE orders_order_outbox RENAME payload_before TO other $$);
TRUNCATE orders_order_outbox;

-- A chunk of a backfill
SELECT * FROM outbox._emit_snapshot('orders', 'order', 'SELECT * FROM shop.orders FOR SHARE');
SELECT outbox.alter_capture('orders', 'order', transform => 'split', reset => '{include_before}');
SELECT * FROM outbox._emit_snapshot('orders', 'order', 'SELECT * FROM shop.orders FOR SHARE');
SELECT * FROM drain('orders_order_outbox');
\i sql/include/finish.sql
DROP ROLE regress_keeper;
