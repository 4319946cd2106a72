-- Managing backfills, in transactions that are rolled back. test/jobs/test_backfill.py runs some.
CREATE ROLE regress_owner;
CREATE ROLE regress_other;
\i sql/include/start.sql
GRANT CREATE ON SCHEMA shop TO regress_owner;
SELECT outbox.grant_admin('regress_owner'), outbox.grant_admin('regress_other');
CREATE TABLE secrets (id int);
SET ROLE regress_owner;
CREATE TABLE items (id int PRIMARY KEY, price int);
CREATE TABLE notes (id int);
SELECT outbox.capture('items', 'item'), outbox.capture('notes', 'note', key_columns => '{id}');

SELECT refused('SELECT outbox.' || call) FROM unnest(ARRAY[
    $$backfill(NULL, 'item')$$, $$backfill('items', 'other')$$, $$backfill('notes', 'note')$$,
    $$backfill('items', 'item', 'prize > 0')$$, $$backfill('items', 'item', 'price')$$,
    $$backfill('items', 'item', 'true); DROP TABLE items; SELECT (1')$$,
    $$backfill('items', 'item', 'id IN (TABLE secrets)')$$, $$backfill('items', 'item', rows_per_second => 0)$$,
    $$backfill('items', 'item', chunk_size => 0)$$, $$backfill('items', 'item', chunk_size => NULL)$$,
    $$cancel_backfill('items', 'item')$$]) call;

BEGIN;
SET LOCAL client_min_messages = warning;
CREATE VIEW shown AS SELECT state, condition, rows_per_second, chunk_size, percent FROM outbox.backfills;
SELECT outbox.backfill('items', 'item', 'price > 0 -- sold'), outbox.backfill('items', 'item', 'price > 0 -- sold');
SELECT refused($$SELECT outbox.backfill('items', 'item')$$);
SELECT refused($$ALTER TABLE items DROP price CASCADE$$) ~ 'backfill "?item';
SELECT outbox.alter_backfill('items', 'item', rows_per_second => 10, chunk_size => 5),
       outbox.pause_backfill('items', 'item');
TABLE shown;
SELECT outbox.alter_backfill('items', 'item', reset => '{rows_per_second}'), outbox.resume_backfill('items', 'item');
TABLE shown;

SET ROLE regress_other;
SELECT count(*) FROM outbox.backfills;
SELECT DISTINCT refused(format($$SELECT outbox.%s('items', 'item')$$, function))
FROM unnest('{backfill,alter_backfill,pause_backfill,resume_backfill,cancel_backfill}'::text[]) function;
SET ROLE regress_owner;

SELECT outbox.cancel_backfill('items', 'item');
TABLE shown;
SELECT refused($$SELECT outbox.resume_backfill('items', 'item')$$);
SELECT outbox.backfill('items', 'item', 'price > 1');
TABLE shown;
-- It goes with its capture
DROP TABLE items CASCADE;
SELECT (SELECT count(*) FROM shown), (SELECT count(*) FROM pg_proc WHERE proname LIKE 'query of %');
ROLLBACK;
\i sql/include/finish.sql
DROP ROLE regress_owner, regress_other;
