\i sql/include/start.sql
-- Everything rolls back, so no relay ever sees it.
BEGIN;
SELECT outbox.create_event_type('order.created');
SELECT outbox.create_sink('bus', 'kafka', '{"bootstrap.servers": "127.0.0.1:1", "ssl.key.password": "secret",
                                            "security.protocol": "ssl"}');
SELECT outbox.create_sink('log', 'file', '{"path": "/nonexistent/events.jsonl"}');

-- Repeating a call does nothing, and a difference is named.
SELECT outbox.create_sink('log', 'file', '{"path": "/nonexistent/events.jsonl"}');
SELECT refused(statement) FROM unnest(ARRAY[
    $$SELECT outbox.create_sink('log', 'file', '{"path": "/other"}')$$,
    $$SELECT outbox.create_sink('log', 'kafka', '{}')$$,
    $$SELECT outbox.create_sink('a b', 'file', '{}')$$,
    $$SELECT outbox.create_sink('x', 'kafak', '{}')$$,
    $$SELECT outbox.create_sink('x', 'file', '[]')$$,
    $$SELECT outbox.create_sink('x', 'file', '{"paht": "/x"}')$$,
    $$SELECT outbox.alter_sink('buss', '{}')$$,
    $$SELECT outbox.alter_sink('bus', '{"acks": 0}')$$,
    $$SELECT outbox.alter_sink('bus', reset => '{bootstrap.servers}')$$,
    $$SELECT outbox.drop_sink('nothing')$$]) statement;
SELECT outbox.alter_sink('bus', '{"linger.ms": 7}'), outbox.drop_sink('nothing', if_exists => true);
SELECT name, kind, options FROM outbox.sinks ORDER BY name;

SELECT outbox.create_stream('orders', 'bus', '{order.*}');
SELECT outbox.create_stream('orders', 'bus', '{order.*}');
SELECT name, sink, event_types, start, format, topic, filter, on_error, options, paused, outboxes FROM outbox.streams;
SELECT stream, state, relay_pid, delivered, last_error FROM outbox.status;
SELECT refused(format('SELECT outbox.create_stream(%s)', arguments)) FROM unnest(ARRAY[
    $$'orders', 'bus', '{order.*}', on_error => 'skip'$$,
    $$'', 'bus', '{*}'$$,
    $$NULL, 'bus', '{*}'$$,
    $$'x', 'buss', '{*}'$$,
    $$'x', 'bus', '{}'$$,
    $$'x', 'bus', NULL$$,
    $$'x', 'bus', '{"order created"}'$$,
    $$'x', 'bus', '{*}', start => 'lastest'$$,
    $$'x', 'bus', '{*}', format => 'cloudevent'$$,
    $$'x', 'bus', '{*}', topic => 'my topic'$$,
    $$'x', 'bus', '{*}', topic => ''$$,
    $$'x', 'bus', '{*}', topic => '{eventtype}'$$,
    $$'x', 'bus', '{*}', filter => '$.payload.total'$$,
    $$'x', 'bus', '{*}', on_error => 'ignore'$$,
    $$'x', 'bus', '{*}', options => '{"batchsize": 1}'$$,
    $$'x', 'bus', '{*}', options => '{"batch_size": 0}'$$,
    $$'x', 'bus', '{*}', options => '{"dead_letter_topic": "a/b"}'$$,
    $$'x', 'bus', '{*}', options => '{"dead_letter_topic": {"file": "/x"}}'$$,
    $$'x', 'bus', '{*}', options => '{"on_slot_loss": "halt"}'$$,
    $$'x', 'bus', '{*}', options => '{"tables": {"order_outbox": {}}}'$$,
    $$'x', 'bus', '{*}', options => '{"tables.order_created_outbox.topic": "t"}'$$,
    $$'x', 'log', '{*}', options => '{"mode": "binary"}'$$]) arguments;
SELECT left(refused($$SELECT outbox.create_stream('x', 'bus', '{*}', filter => '$.[')$$), 5);

-- NULL leaves a setting, options merge, and reset clears either.
SELECT outbox.alter_stream('orders', filter => '$.key == "1"', format => 'cloudevents',
                           options => '{"batch-size": 10, "mode": "binary", "tables.order_created_outbox.on_error": "skip"}');
SELECT outbox.alter_stream('orders', topic => 'shop.{event_type}',
                           options => '{"tables": {"shop.order_created_outbox": {"filter": "true"}}}');
SELECT format, topic, filter, options FROM outbox.streams;
SELECT refused(statement) FROM unnest(ARRAY[
    $$SELECT outbox.alter_stream('orders', sink => 'log')$$,
    $$SELECT outbox.create_sink('bus', 'file', '{"path": "/x"}', replace => true)$$,
    $$SELECT outbox.alter_stream('orders', reset => '{fitler}')$$,
    $$SELECT outbox.alter_stream('orders', reset => '{sink}')$$,
    $$SELECT outbox.alter_stream('order')$$,
    $$SELECT outbox.drop_sink('bus')$$,
    $$SELECT outbox.wait_for_delivery('orders')$$,
    $$SELECT outbox.wait_for_delivery('orders', '-1s')$$,
    $$SELECT outbox.skip_event('orders', '1')$$,
    $$SELECT outbox.redrive('orders', '1')$$,
    $$SELECT outbox.redrive('orders', payload => '{}')$$,
    $$SELECT outbox.discard_dead_letters('orders', '1')$$,
    $$SELECT outbox.replay('orders', now(), 'pg_class')$$]) statement;
SELECT outbox.alter_stream('orders', reset => '{filter,topic,batch_size,tables.order_created_outbox.filter}');
SELECT format, topic, filter, options FROM outbox.streams;
SELECT outbox.create_stream('orders', 'log', '{*}', replace => true);
SELECT sink, format, options FROM outbox.streams;

SELECT outbox._matches(repeat('a', 10000000), ARRAY['*' || repeat('a', 5000000) || 'b']);

SELECT outbox.pause_stream('orders');
SELECT state FROM outbox.status;
SELECT outbox.resume_stream('orders');

-- Undelivered events are given up only by force.
SELECT outbox.emit('order.created', '{}') IS NOT NULL;
SELECT refused(statement) FROM unnest(ARRAY[
    $$SELECT outbox.wait_for_delivery('orders')$$,
    $$SELECT outbox.drop_stream('orders')$$,
    $$SELECT outbox.drop_event_type('order.created')$$,
    $$DROP TABLE order_created_outbox$$]) statement;
SELECT outbox.drop_stream('orders', force => true), outbox.drop_stream('orders', if_exists => true);
SELECT outbox.create_stream('other', 'log', '{*}'), outbox.drop_sink('log', force => true);
SELECT count(*) FROM outbox.streams;
ROLLBACK;
\i sql/include/finish.sql
