-- The tables that the two manifests in this folder name.

CREATE SCHEMA sales;
CREATE TABLE sales.payment_due_outbox (id bigserial PRIMARY KEY, payload jsonb NOT NULL);
CREATE TABLE sales.parcels_outbox (p_id bigserial PRIMARY KEY, p_body json NOT NULL);
CREATE TABLE sales.pallets_outbox (id bigserial PRIMARY KEY, payload varchar NOT NULL);

CREATE TABLE customers (customer_id int PRIMARY KEY, name text NOT NULL);
CREATE TABLE payments (
    payment_id  bigint PRIMARY KEY,
    customer_id int NOT NULL REFERENCES customers,
    paid_at     timestamptz NOT NULL DEFAULT now(),
    amount      numeric NOT NULL
);
CREATE INDEX ON payments (paid_at);
