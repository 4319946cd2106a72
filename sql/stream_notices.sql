\i sql/include/start.sql
-- Everything rolls back, so no relay ever sees it.
BEGIN;
SELECT outbox.create_sink('log', 'file', '{"path": "/nonexistent/events.jsonl"}');
CREATE VIEW unmatched AS SELECT severity, message, fix FROM outbox.diagnose() WHERE problem = 'unmatched_pattern';

-- A stream may come before its outbox.
SELECT outbox.create_stream('s', 'log', '{order.*}', topic => 'orders');
TABLE unmatched;
CREATE TABLE orders (id int PRIMARY KEY);
SELECT outbox.capture('orders', 'order.{op}');
TABLE unmatched;

-- A mistyped pattern is an error where it leaves a stream or an outbox alone.
SELECT outbox.alter_stream('s', event_types => '{odrer.*}');
TABLE unmatched;
SELECT outbox.alter_stream('s', event_types => '{order.*,order.cretaed}');
TABLE unmatched;

-- Topics that part a table's events. Only a change says so.
SELECT outbox.create_stream('s', 'log', '{order.*}', replace => true);
SELECT outbox.create_stream('s', 'log', '{order.*}', replace => true), outbox.alter_stream('s', on_error => 'skip');
SELECT outbox.alter_stream('s', topic => '{table}.{op}');
SELECT outbox.alter_stream('s', topic => '{table}');
SELECT outbox.alter_stream('s', event_types => '{order.created}', reset => '{topic}');

-- The same for two outboxes of one table, a CDC table, and a table whose rows name their type.
CREATE TABLE carts (id int PRIMARY KEY);
CREATE TABLE items (id int PRIMARY KEY);
CREATE TABLE own (id int PRIMARY KEY, kind text, account text, payload jsonb);
SELECT outbox.capture('carts', 'cart.changed'), outbox.create_event_type('cart.paid', 'carts');
SELECT outbox.register_cdc('items', 'item.{op}');
SELECT outbox.alter_stream('s', event_types => '{cart.*,item.*}');
SELECT outbox.create_stream('s', 'log', '{item.*}', format => 'debezium', options => '{"topic_prefix": "shop"}',
                            replace => true);
SELECT outbox.drop_stream('s', force => true);
SELECT outbox.register_table('own', type_column => 'kind', key_column => 'account');
SELECT outbox.create_stream('s', 'log', '{account.*}');

-- Events without a key have no order to lose.
CREATE TABLE clicks (id int);
SELECT outbox.alter_table('own', reset => '{key_column}'), outbox.capture('clicks', 'click.{op}', key_columns => '{}');
SELECT outbox.alter_stream('s', event_types => '{account.*,click.*}');

-- An outbox that comes after its stream says so too, but not with each later change.
CREATE TABLE accounts (id int PRIMARY KEY);
SELECT outbox.capture('accounts', 'account.{op}');
SELECT outbox.alter_event_type('account.{op}', retention => '1 day');
ROLLBACK;
\i sql/include/finish.sql
