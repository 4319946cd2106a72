-- One event trigger for each phase of a command. extension/ddl/event_triggers.cpp has their checks, in order. They come
-- last, so that they never see half of the extension, and fire under every session_replication_role.

-- The first two have the same tags, because the start of a command leaves notes for its end. ALTER of any kind of
-- relation can rename a table's column. SECURITY LABEL needs the library loaded at its start, to provide the label.
CREATE EVENT TRIGGER outbox_ddl_command_start ON ddl_command_start
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'DROP TABLE', 'CREATE FOREIGN TABLE', 'ALTER FOREIGN TABLE',
                 'CREATE SCHEMA', 'ALTER SCHEMA', 'DROP SCHEMA', 'CREATE TRIGGER', 'ALTER TRIGGER',
                 'ALTER INDEX', 'DROP INDEX', 'ALTER TYPE', 'ALTER VIEW', 'ALTER MATERIALIZED VIEW',
                 'ALTER FUNCTION', 'ALTER ROUTINE', 'ALTER AGGREGATE', 'DROP FUNCTION', 'DROP ROUTINE',
                 'GRANT', 'REVOKE', 'CREATE POLICY', 'ALTER POLICY', 'DROP OWNED', 'SECURITY LABEL', 'DROP EXTENSION')
    EXECUTE FUNCTION outbox._at_ddl_command_start();
ALTER EVENT TRIGGER outbox_ddl_command_start ENABLE ALWAYS;

CREATE EVENT TRIGGER outbox_ddl_command_end ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'DROP TABLE', 'CREATE FOREIGN TABLE', 'ALTER FOREIGN TABLE',
                 'CREATE SCHEMA', 'ALTER SCHEMA', 'DROP SCHEMA', 'CREATE TRIGGER', 'ALTER TRIGGER',
                 'ALTER INDEX', 'DROP INDEX', 'ALTER TYPE', 'ALTER VIEW', 'ALTER MATERIALIZED VIEW',
                 'ALTER FUNCTION', 'ALTER ROUTINE', 'ALTER AGGREGATE', 'DROP FUNCTION', 'DROP ROUTINE',
                 'GRANT', 'REVOKE', 'CREATE POLICY', 'ALTER POLICY', 'DROP OWNED', 'SECURITY LABEL', 'DROP EXTENSION')
    EXECUTE FUNCTION outbox._at_ddl_command_end();
ALTER EVENT TRIGGER outbox_ddl_command_end ENABLE ALWAYS;

CREATE EVENT TRIGGER outbox_sql_drop ON sql_drop EXECUTE FUNCTION outbox._at_sql_drop();
ALTER EVENT TRIGGER outbox_sql_drop ENABLE ALWAYS;

CREATE EVENT TRIGGER outbox_table_rewrite ON table_rewrite EXECUTE FUNCTION outbox._at_table_rewrite();
ALTER EVENT TRIGGER outbox_table_rewrite ENABLE ALWAYS;
