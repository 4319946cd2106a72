-- Predicates, transforms and queries run long after they were registered. A command that takes away a
-- privilege which one of them needs is refused.

-- A dump revokes before it grants.
CREATE FUNCTION outbox._verify_privileges() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    note CONSTANT text := 'outbox_internal.missing_privileges';
BEGIN
    IF outbox._is_restoring() THEN
        RETURN;
    ELSIF TG_EVENT = 'ddl_command_start' THEN
        PERFORM set_config(note, outbox._privilege_gaps()::text, true);
    ELSE
        PERFORM outbox._check_privileges(coalesce(nullif(current_setting(note, true), ''), '{}')::text[]);
    END IF;
END $$;

CREATE EVENT TRIGGER outbox_note_privileges ON ddl_command_start
    WHEN TAG IN ('REVOKE', 'DROP OWNED', 'ALTER TABLE', 'ALTER VIEW', 'ALTER MATERIALIZED VIEW', 'ALTER FOREIGN TABLE',
                 'ALTER FUNCTION', 'ALTER ROUTINE', 'ALTER AGGREGATE', 'ALTER SCHEMA')
    EXECUTE FUNCTION outbox._verify_privileges();
ALTER EVENT TRIGGER outbox_note_privileges ENABLE ALWAYS;

CREATE EVENT TRIGGER outbox_verify_privileges ON ddl_command_end
    WHEN TAG IN ('REVOKE', 'DROP OWNED', 'ALTER TABLE', 'ALTER VIEW', 'ALTER MATERIALIZED VIEW', 'ALTER FOREIGN TABLE',
                 'ALTER FUNCTION', 'ALTER ROUTINE', 'ALTER AGGREGATE', 'ALTER SCHEMA')
    EXECUTE FUNCTION outbox._verify_privileges();
ALTER EVENT TRIGGER outbox_verify_privileges ENABLE ALWAYS;
