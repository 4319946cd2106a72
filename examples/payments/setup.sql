-- One message per customer and six-hour window, with that customer's payments.
\set ON_ERROR_STOP on
\if :{?brokers}
\else
    \set brokers localhost:9092
\endif

CREATE EXTENSION IF NOT EXISTS pg_outbox;

CREATE TABLE customers (
    customer_id integer PRIMARY KEY,
    name        text NOT NULL
);

CREATE TABLE payments (
    payment_id  bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer_id integer NOT NULL REFERENCES customers,
    paid_at     timestamptz NOT NULL DEFAULT now(),
    amount      numeric(12, 2) NOT NULL
);
CREATE INDEX ON payments (paid_at);

SELECT date_trunc('day', now() - interval '24 hours', 'UTC') AS yesterday \gset

INSERT INTO customers VALUES (1, 'Ada'), (2, 'Grace');
INSERT INTO payments (customer_id, paid_at, amount)
SELECT customer_id, :'yesterday'::timestamptz + hour * interval '1 hour', amount
FROM (VALUES (1, 1, 19.90), (2, 2, 5.00), (1, 3, 42.00), (1, 7, 7.50)) paid (customer_id, hour, amount);

SELECT outbox.create_publisher('payments-by-customer', 'customer.payments', $$
    SELECT customer_id AS key,
           json_build_object(
               'customer', json_build_object('customer_id', customer_id, 'name', c.name),
               'payments', json_agg(json_build_object('payment_id', payment_id, 'paid_at', paid_at, 'amount', amount)
                                    ORDER BY payment_id)) AS payload
    FROM payments JOIN customers c USING (customer_id)
    WHERE paid_at >= $1 AND paid_at < $2
    GROUP BY customer_id, c.name
    $$, start_at => :'yesterday', step => '6 hours');

SELECT outbox.create_sink('bus', 'kafka', jsonb_build_object('bootstrap.servers', :'brokers'));
SELECT outbox.create_stream('payments', 'bus', '{customer.payments}');
