-- What a change of privileges means. Predicates, transforms and queries run long after they were registered, so a
-- command that takes away a privilege which one of them needs is refused. A restore is exempt: a dump revokes before
-- it grants.

-- Whether stored code runs as the owner of one of these tables, or reads one. NULL is any object. The check reads every
-- capture, so it is left out for other tables, such as the outbox that each new capture creates and revokes access to.
CREATE FUNCTION outbox._code_depends_on(tables oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
BEGIN
    RETURN tables IS NULL
        OR EXISTS (SELECT FROM outbox._captures WHERE relation = ANY (tables) AND (aggregate OR predicates <> '{}'))
        OR EXISTS (SELECT FROM outbox._aggregate_children WHERE child = ANY (tables))
        OR outbox._is_queried(tables);
END $$;

-- NULL if the command cannot add to them.
CREATE FUNCTION outbox._privilege_gaps_before_ddl(tables oid[]) RETURNS text[]
LANGUAGE sql
RETURN CASE WHEN NOT outbox._is_restoring() AND outbox._code_depends_on(tables) THEN outbox._privilege_gaps() END;

-- Without `known_gaps`, a table may still have been captured while the command waited for its lock.
CREATE FUNCTION outbox._check_privileges_after_ddl(tables oid[], known_gaps text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT outbox._is_restoring() AND (known_gaps IS NOT NULL OR outbox._code_depends_on(tables)) THEN
        PERFORM outbox._check_privileges(coalesce(known_gaps, '{}'));
    END IF;
END $$;

-- A stream carries only what its owner may read. NULL is every table.
CREATE FUNCTION outbox._after_readers_change(tables oid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (TABLE outbox._live_states) THEN
        PERFORM outbox._check_streams_after_ddl(tables::regclass[], may_refuse => false);
        PERFORM outbox._review_coverage(tables);
    END IF;
END $$;
