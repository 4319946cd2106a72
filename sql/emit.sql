\i sql/include/start.sql
SELECT outbox.create_event_type('note');

-- Payloads and keys of every kind
SELECT count(*) FROM (VALUES
    (outbox.emit('note', '{"untyped": 1.50}')),
    (outbox.emit('note', '{"b": 1, "a": [1e3]}'::jsonb, 'untyped')),
    (outbox.emit('note', '{"b": 1,  "a": 2}'::json, 42)),
    (outbox.emit('note', '"text"'::varchar, key => 1.50)),
    (outbox.emit('note', NULL, 'tombstone'::text)),
    (outbox.emit('note', '1', NULL)),
    (outbox.emit('note', '1', '')),
    (outbox.emit('note', '1', timestamptz '2024-02-29 12:00+01')),
    (outbox.emit('note', '1', uuid 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11')),
    (outbox.emit('note', '1', ARRAY['a', NULL])),
    (outbox.emit('note', '1', ROW(1, 'a"b'))),
    (outbox.emit('note', '1', 'a"b'::name)),
    (outbox.emit('note', '1', ' "\u00e9\n" '::json)),
    (outbox.emit('note', '1', 'NaN'::float8))) calls;
SELECT * FROM drain('note_outbox');
PREPARE untyped AS SELECT outbox.emit($1, $2, $3, $4, $5);
EXECUTE untyped('note', '[]', 'k', '{"trace": "t"}', '00000000-0000-0000-0000-000000000001');
SELECT id, key, op, headers, payload FROM note_outbox;
TRUNCATE note_outbox;

-- Ids are UUIDv7 of the event's time, and a plain INSERT gets the same defaults
SELECT outbox.emit('note', '1') AS id \gset
INSERT INTO note_outbox (payload) VALUES ('2');
SELECT id = :'id', op, id::text ~ '^.{14}7.{4}[89ab]',
       abs(('x' || left(replace(id::text, '-', ''), 12))::bit(48)::bigint / 1000.0 - extract(epoch FROM occurred_at)) < 60
FROM note_outbox ORDER BY seq;
SELECT count(DISTINCT outbox.emit('note', '1')) FROM generate_series(1, 1000);
SET enable_seqscan = off;
SELECT count(*) FROM note_outbox WHERE seq > 0;
RESET enable_seqscan;
TRUNCATE note_outbox;

-- Choosing the outbox
CREATE TABLE a (id int PRIMARY KEY);
CREATE TABLE b (id int PRIMARY KEY, payload json);
SELECT outbox.create_event_type('shared', 'a');
SELECT outbox.emit('shared', '1') IS NOT NULL;
SELECT outbox.create_event_type('shared', 'b');
SELECT refused($$ SELECT outbox.emit('shared', '2') $$);
SELECT outbox.emit('shared', '3', relation => 'b') IS NOT NULL;
SELECT outbox.emit('shared', '4', relation => 'a_shared_outbox') IS NOT NULL;
SELECT * FROM drain('a_shared_outbox');
SELECT * FROM drain('b_shared_outbox');
SELECT refused($$ SELECT outbox.emit('note', '1', relation => 'a') $$);
SELECT refused($$ SELECT outbox.emit('nose', '1') $$);
SELECT refused($$ SELECT outbox.emit(NULL, '1') $$);
SELECT outbox.register_table('b', 'own');
SELECT refused($$ SELECT outbox.emit('own', '1') $$);
SELECT outbox.capture('a', 'a.{op}');
SELECT outbox.emit('a.created', '5') IS NOT NULL;
SELECT * FROM drain('a_a_op_outbox');

-- Limits, for emit and for INSERT
CREATE FUNCTION nested(depth int) RETURNS text RETURN repeat('[', depth) || repeat(']', depth);
SELECT count(*) FROM (VALUES (outbox.emit('note', nested(1000))), (outbox.emit('note', nested(1000)::json)),
                             (outbox.emit('note', nested(1000)::jsonb, repeat('k', 1048576)))) calls;
TRUNCATE note_outbox;
SELECT refused($$ SELECT outbox.emit('note', nested(1001)) $$);
SELECT refused($$ SELECT outbox.emit('note', nested(1001)::json) $$);
SELECT refused($$ SELECT outbox.emit('note', nested(1001)::jsonb) $$);
SELECT refused($$ SELECT outbox.emit('note', '"' || repeat(repeat('x', 1024), 65536) || '"') $$);
SELECT refused($$ SELECT outbox.emit('note', '1', repeat('k', 1048577)) $$);
SELECT refused($$ SELECT outbox.emit('note', '1', headers => jsonb_build_object('h', repeat('h', 1048576))) $$);
SELECT refused($$ SELECT outbox.emit('note', '1', headers => '[]') $$);
SELECT refused($$ SELECT outbox.emit('note', 'secret') $$);
SELECT refused($$ SELECT outbox.emit('note', '') $$);
SELECT refused($$ INSERT INTO note_outbox (payload) VALUES (nested(1001)::json) $$);
SELECT refused($$ INSERT INTO note_outbox (op) VALUES ('insert') $$);
SELECT refused($$ SET transaction_read_only = on; SELECT outbox.emit('note', '1') $$);
SELECT count(*) FROM note_outbox;

-- Whatever is added to an outbox is honoured
CREATE UNIQUE INDEX plain ON note_outbox (id);
SELECT refused($$ SELECT outbox.emit('note', '1', id => md5('')::uuid) FROM generate_series(1, 2) $$);
CREATE UNIQUE INDEX expression ON note_outbox (lower(key));
SELECT refused($$ SELECT outbox.emit('note', '1', key) FROM unnest('{a,A}'::text[]) key $$);
DROP INDEX expression;
ALTER TABLE note_outbox ADD CONSTRAINT keyed CHECK (key IS NOT NULL);
SELECT refused($$ SELECT outbox.emit('note', '1') $$);
ALTER TABLE note_outbox DROP CONSTRAINT keyed, ADD tenant text NOT NULL DEFAULT 'acme';
SELECT outbox.emit('note', '1') IS NOT NULL;
SELECT payload, tenant FROM note_outbox;
\i sql/include/finish.sql
