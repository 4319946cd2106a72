-- Three transactions of an application that knows nothing of pg_outbox.
\set ON_ERROR_STOP on

BEGIN;
INSERT INTO orders VALUES (7, 'Ada');
INSERT INTO order_lines VALUES (7, 'ink', 1), (7, 'pen', 2);
COMMIT;

BEGIN;
DELETE FROM order_lines WHERE order_id = 7 AND sku = 'ink';
UPDATE order_lines SET quantity = 5 WHERE order_id = 7 AND sku = 'pen';
COMMIT;

UPDATE orders SET is_active = false WHERE order_id = 7;
