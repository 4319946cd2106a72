\set ECHO none
RESET ROLE;
SET client_min_messages = warning;
DROP SCHEMA shop CASCADE;
SELECT format('left behind: %s outboxes, %s captures',
              (SELECT count(*) FROM outbox.event_types), (SELECT count(*) FROM outbox.captures));
DROP EXTENSION pg_outbox;
\set ECHO all
