-- 0.1.0 only warned after a TRUNCATE. Now its triggers must fire before, to see the rows.
--
-- CREATE OR REPLACE TRIGGER would lock writers out of the captured tables. Those take such a table before they make
-- way for the update, so under load it would never get all its locks. The lock that it holds keeps out TRUNCATE, the
-- only command that these triggers concern. Updating pg_class has other sessions read the triggers again.
WITH renewed AS (
    UPDATE pg_trigger SET tgtype = 34 -- BEFORE TRUNCATE
    FROM (SELECT relation, trigger_name FROM outbox._captures
          UNION ALL SELECT child, trigger_name FROM outbox._aggregate_children) captured
    WHERE tgrelid = relation AND tgname = trigger_name || ':truncate' AND tgtype = 32 -- AFTER TRUNCATE
      AND tgfoid = 'outbox.capture_change'::regproc
    RETURNING tgrelid)
UPDATE pg_class SET relhastriggers = true WHERE oid IN (TABLE renewed);
