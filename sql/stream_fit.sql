\i sql/include/start.sql
-- Everything rolls back, so no relay ever sees it.
BEGIN;
SET client_min_messages = error;
SELECT outbox.create_sink('bus', 'kafka', '{"bootstrap.servers": "127.0.0.1:1"}');
SELECT outbox.create_sink('nakadi', 'nakadi', '{"url": "http://127.0.0.1:1"}');
SELECT outbox.create_sink('queues', 'sqs', '{"queue_url": "http://127.0.0.1:1/1/{topic}.fifo", "region": "test",
                                             "access_key_id": "dummy", "secret_access_key": "dummy"}');

-- Why a stream with these arguments is refused. One that is accepted is rolled back.
CREATE FUNCTION stream(arguments text, sink text DEFAULT 'bus') RETURNS text LANGUAGE sql
RETURN replace(refused(format('DO $do$ BEGIN PERFORM outbox.create_stream(''new'', %L, %s); RAISE ''accepted''; END $do$',
                              sink, arguments)), 'P0001 ', '');
CREATE FUNCTION filter(event_type text, filter text) RETURNS text LANGUAGE sql
RETURN filter || E'\n    ' || stream(format('%L, filter => %L', ARRAY[event_type], filter));

CREATE TABLE orders (id int PRIMARY KEY, tenant text, type text, total numeric, placed date, doc jsonb);
SELECT outbox.register_cdc('orders', 'order.{op}');

-- A filter may not depend on a column that deletes lack, however it gets there.
SELECT split_part(filter('order.*', f), ':', 1) FROM unnest(ARRAY[
    '$.payload.id > 0 && !($.payload.tenant == "a")',
    'exists($.payload ? (@.tenant == "a"))',
    'exists($ ? (@.payload.tenant == "a"))',
    'strict $.payload.doc.kind starts with "a"',
    '$.payload.* == "a"',
    '($.payload.id - $.payload.total).abs() > 1',
    '$.op == "create" || $.payload.tenant == "a"']) f;
SELECT filter('order.*', '$.payload.tenant == "a"');
SELECT stream($$'{order.*}', options => '{"tables.orders.filter": "$.payload.tenant == \"a\""}'$$) ~ 'a delete lacks';

-- These do not.
SELECT filter('order.*', f) FROM unnest(ARRAY[
    '$.payload.id > 0 && $.type != "x" && $.headers.tenant == "$.payload.tenant || "',
    '$.op == "delete" || $.payload.tenant == "a"',
    '$.op != "delete" && $.payload.tenant == "a" || $.op == "delete" && $.payload.id > 5',
    '$.source.table != "orders" && $.payload.tenant == "a"',
    '!($.type == "order.deleted" || $.payload.tenant != "a")',
    '$.payload.of_another_table == 1']) f;
SELECT filter('order.created', '$.payload.tenant == "a"');

-- Comparisons that are never true or false.
SELECT filter('nothing', f) FROM unnest(ARRAY['$.payload.a == 1 && $.key == 42', '"1" < $.source.lsn', '$.id == $id']) f;
SELECT filter('order.created', f) FROM unnest(ARRAY[
    '$.payload.total > "10"',
    '$.payload.tenant == 7 || $.op == "delete"',
    '$.payload.tenant != null && $.payload.placed > "2024" && $.payload.doc == 7 && $.key.double() > 1']) f;

-- Columns that the options name.
CREATE TABLE own (id int, kind text, payload bytea);
SELECT outbox.register_table('own');
CREATE TABLE users (id int PRIMARY KEY, region text, secret text);
SELECT outbox.capture('users', 'user', columns => '{id,region}');
SELECT stream(format('%L, options => %L', types, options)) FROM (VALUES
    ('{own}', '{"route_column": "knid"}'),
    ('{own}', '{"key_column": "payload"}'),
    ('{own}', '{"timestamp_column": "kind"}'),
    ('{own}', '{"placements": "kind:partition"}'),
    ('{own}', '{"placements": "absent:header", "on_missing_column": "ignore", "compat": "debezium"}'),
    ('{user}', '{"route_column": "secret"}'),
    ('{user}', '{"route_column": "region"}'),
    ('{order.*}', '{"route.by.field": "tenant"}'),
    ('{order.created}', '{"route_column": "tenant"}')) cases (types, options);

-- Topics and payloads that the sink cannot take.
CREATE TABLE "two words" (id int, payload json);
SELECT outbox.register_table('"two words"', '2words');
SELECT stream($$'{2words}', topic => 'shop.{table}'$$);
SELECT stream($$'{2words}', options => '{"dead_letter_topic": "{table}.dead"}'$$);
SELECT stream($$'{2words}'$$, 'nakadi');
SELECT stream($$'{order.*}'$$, 'queues');
SELECT stream($$'{order.*}', topic => '{table}-{op}'$$, 'queues');
SELECT stream($$'{own}'$$, 'nakadi');

-- The default operations suit every stream. A truncate that was asked for must have a topic.
CREATE TABLE stock (id int PRIMARY KEY, region text);
ALTER TABLE stock REPLICA IDENTITY FULL;
SELECT outbox.register_cdc('stock', 'stock');
SELECT stream(arguments, sink) FROM (VALUES
    ($$'{stock}'$$, 'nakadi'),
    ($$'{stock}'$$, 'queues'),
    ($$'{stock}', options => '{"route_column": "region"}'$$, 'bus')) cases (arguments, sink);
SAVEPOINT without_streams;
SELECT outbox.alter_cdc('stock', 'stock.{op}');
SELECT stream($$'{stock.truncated}', options => '{"route_column": "region"}'$$);
SELECT outbox.alter_cdc('stock', 'stock', operations => '{insert,truncate}');
SELECT stream(arguments) FROM (VALUES
    ($$'{stock}', options => '{"route_column": "region"}'$$),
    ($$'{stock}', options => '{"route_column": "region"}', filter => '$.op != "truncate"'$$),
    ($$'{stock}', options => '{"route_column": "region", "route_topic": "stock"}'$$)) cases (arguments);
SELECT outbox.create_stream('users', 'bus', '{user}', options => '{"route_column": "id"}');
SELECT refused($$SELECT outbox.alter_capture('users', 'user', on_truncate => 'event')$$);
SELECT outbox.create_stream('stock', 'bus', '{stock}');
UPDATE outbox._streams SET options = '{"route_column": "region"}' WHERE name = 'stock';
SELECT object, fix FROM outbox.diagnose() WHERE problem = 'stream_misfit';

-- A change of the sink counts as one of its streams.
SELECT outbox.create_sink('other', 'kafka', '{"bootstrap.servers": "127.0.0.1:1"}');
SELECT outbox.create_stream('own', 'other', '{own}');
SELECT refused($$SELECT outbox.create_sink('other', 'nakadi', '{"url": "http://127.0.0.1:1"}', replace => true)$$);
SELECT outbox.alter_sink('queues', '{"queue_url": "http://127.0.0.1:1/1/all"}');
SELECT outbox.create_stream('orders', 'queues', '{order.*}');
SELECT refused($$SELECT outbox.alter_sink('queues', '{"queue_url": "http://127.0.0.1:1/1/{topic}"}')$$);
ROLLBACK TO without_streams;

-- The delete of an aggregate has neither children nor the query's members.
CREATE TABLE carts (id int PRIMARY KEY, tenant text);
CREATE TABLE items (id int PRIMARY KEY, cart int REFERENCES carts, sku text);
SELECT outbox.capture_aggregate('carts', 'cart', '{items}');
SELECT filter('cart', f) FROM unnest(ARRAY['$.payload.items[*].sku == "pen"', '$.payload.tenant == "a"']) f;
SELECT outbox.alter_aggregate('carts', 'cart', query => 'SELECT json_build_object(''size'', $1)');
SELECT filter('cart', '$.payload.size > 1');

SELECT outbox.create_stream('boxes', 'bus', '{box}', filter => '$.payload.items[*].sku == "pen"');
SELECT refused($$SELECT outbox.capture_aggregate('carts', 'box', '{items}')$$);

-- From the table's side, when the stream is there first.
SELECT outbox.create_stream('later', 'bus', '{later.*}', filter => '$.payload.tenant == "a"',
                            options => '{"route_column": "region"}');
CREATE TABLE later (id int PRIMARY KEY, tenant text, region text, note text) PARTITION BY LIST (id);
CREATE TABLE later_1 PARTITION OF later FOR VALUES IN (1);
SELECT refused(statement) FROM unnest(ARRAY[
    $$SELECT outbox.register_cdc('later', 'later.changed')$$,
    $$SELECT outbox.create_event_type('later.emitted')$$,
    $$SELECT outbox.alter_table('own', event_type => 'later.own')$$,
    $$SELECT outbox.capture('later', 'later.captured', columns => '{id,tenant}')$$]) statement;
SELECT outbox.register_cdc('later', 'later.changed', '{insert,update}');
SELECT refused($$SELECT outbox.alter_cdc('later', operations => '{insert,delete}')$$) ~ 'a delete lacks';
ALTER TABLE later REPLICA IDENTITY FULL;
ALTER TABLE later_1 REPLICA IDENTITY FULL;
SELECT outbox.alter_cdc('later', operations => '{insert,update,delete}');
CREATE TABLE later_2 PARTITION OF later FOR VALUES IN (2);
SELECT outbox.capture('users', 'later.user', columns => '{id,region}');
SELECT refused(statement) FROM unnest(ARRAY[
    'ALTER TABLE later DROP region',
    'ALTER TABLE later RENAME region TO area',
    'ALTER TABLE later DROP tenant',
    'ALTER TABLE later RENAME tenant TO customer',
    'ALTER TABLE later ALTER tenant TYPE int USING 1',
    'ALTER TABLE users DROP region',
    $$SELECT outbox.alter_capture('users', 'later.user', columns => '{id}')$$]) statement;
ALTER TABLE later DROP note;
ALTER TABLE users RENAME region TO area;

-- A filter that takes either name lets the column be renamed.
SELECT outbox.alter_stream('later', filter => '$.payload.tenant == "a" || $.payload.customer == "a"');
ALTER TABLE later RENAME tenant TO customer;
SELECT outbox.alter_stream('later', filter => '$.payload.customer == "a"', reset => '{route_column}');

-- A migration may pass through a lesser identity. The misfit then hinders only a call that changes the filter.
RESET client_min_messages;
ALTER TABLE later_2 REPLICA IDENTITY DEFAULT;
SET client_min_messages = error;
SELECT severity, problem, object, fix FROM outbox.diagnose() WHERE problem = 'stream_misfit';
SELECT outbox.alter_stream('later', on_error => 'dead_letter');
ALTER TABLE later ADD note text;
SELECT refused($$SELECT outbox.alter_stream('later', filter => '$.payload.customer == "b"')$$) ~ 'a delete lacks';
ALTER TABLE later_2 REPLICA IDENTITY FULL;
SELECT count(*) FROM outbox.diagnose() WHERE problem = 'stream_misfit';

-- A GRANT can give a stream a table that does not fit.
CREATE ROLE regress_reader;
SELECT outbox.grant_sink('nakadi', 'regress_reader');
SELECT outbox.create_stream('granted', 'nakadi', '{none}');
SELECT outbox.alter_stream('granted', owner => 'regress_reader', event_types => '{own}');
RESET client_min_messages;
GRANT USAGE ON SCHEMA shop TO regress_reader;
GRANT SELECT ON own TO regress_reader;
SET client_min_messages = error;
REVOKE UPDATE (payload) ON own FROM PUBLIC;

-- What an earlier version stored is in the way of nothing else, and can be put right.
SELECT outbox.create_stream('old', 'bus', '{order.*}');
UPDATE outbox._streams SET filter = '$.key == 42', options = '{"route_column": "absent"}' WHERE name = 'old';
SELECT outbox.alter_sink('bus', '{"linger.ms": 1}'), outbox.alter_stream('old', on_error => 'skip'),
       outbox.alter_cdc('orders', operations => '{insert,delete}');
RESET client_min_messages;
ALTER TABLE orders ADD note text, DROP doc;
SELECT outbox.alter_stream('old', reset => '{route_column}');
SELECT outbox.alter_stream('old', filter => '$.key == "42"');
ALTER TABLE orders DROP note;
ROLLBACK;
\i sql/include/finish.sql
