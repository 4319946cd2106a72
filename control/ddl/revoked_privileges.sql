-- What a change of privileges means. Predicates, transforms and queries run long after they were registered, so a
-- command that takes away a privilege which one of them needs is refused. A restore is exempt: a dump revokes before
-- it grants.

CREATE FUNCTION outbox._privilege_gaps_before_ddl() RETURNS text[]
LANGUAGE sql
RETURN CASE WHEN outbox._is_restoring() THEN '{}' ELSE outbox._privilege_gaps() END;

CREATE FUNCTION outbox._check_privileges_after_ddl(known_gaps text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT outbox._is_restoring() THEN
        PERFORM outbox._check_privileges(known_gaps);
    END IF;
END $$;

-- A stream carries only what its owner may read. NULL is every table.
CREATE FUNCTION outbox._after_readers_change(tables oid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (TABLE outbox._live_states) THEN
        PERFORM outbox._check_streams_after_ddl(tables::regclass[]);
        PERFORM outbox._review_coverage(tables);
    END IF;
END $$;
