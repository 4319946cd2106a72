-- One message per order and transaction, with the order's lines.
\set ON_ERROR_STOP on
\if :{?brokers}
\else
    \set brokers localhost:9092
\endif

CREATE EXTENSION IF NOT EXISTS pg_outbox;

CREATE TABLE orders (
    order_id  bigint PRIMARY KEY,
    customer  text NOT NULL,
    is_active boolean NOT NULL DEFAULT true
);

CREATE TABLE order_lines (
    order_id bigint REFERENCES orders ON DELETE CASCADE,
    sku      text,
    quantity integer NOT NULL,
    PRIMARY KEY (order_id, sku)
);

SELECT outbox.capture_aggregate('orders', 'shop.order', children => '{order_lines}', deleted_when => 'NOT is_active');

SELECT outbox.create_sink('bus', 'kafka', jsonb_build_object('bootstrap.servers', :'brokers'));
SELECT outbox.create_stream('orders', 'bus', '{shop.order}');
