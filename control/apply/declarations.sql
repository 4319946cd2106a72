-- What `pg_outbox apply` has made, and from which source, so that --prune removes nothing else.

CREATE VIEW outbox.declarations WITH (security_barrier) AS
    SELECT kind, coalesce(name, relation::text) AS name, source, database FROM outbox._declarations
    WHERE has_function_privilege('outbox._admin_privilege()'::regprocedure::oid, 'EXECUTE')
       OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON VIEW outbox.declarations IS 'What pg_outbox apply has made, and from which source';
GRANT SELECT ON outbox.declarations TO PUBLIC;

CREATE FUNCTION outbox._set_source(kind text, name text, source text, database text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    registered regclass;
BEGIN
    PERFORM outbox._check_given('kind', kind);
    PERFORM outbox._check_names('kind', ARRAY[kind], '{table,stream,publisher}');
    IF kind = 'table' THEN
        registered := (outbox._registration(name::regclass, true)).relation;
        name := NULL;
    ELSIF kind = 'stream' THEN
        PERFORM outbox._start_managing_stream(name);
    ELSE
        PERFORM outbox._start_managing_publisher(name);
    END IF;
    DELETE FROM outbox._declarations d WHERE d.kind = $1 AND (d.name = $2 OR d.relation = registered);
    IF source IS NOT NULL THEN
        INSERT INTO outbox._declarations VALUES (kind, name, registered, source, database);
    END IF;
END $$;

CREATE FUNCTION outbox.set_source(kind text, name text, source text, database text DEFAULT NULL) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.set_source IS
    'Hands a table, stream or publisher to a source of pg_outbox apply, or with NULL takes it back';

CREATE FUNCTION outbox._is_delivered(stream text, relation regclass) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    state outbox._live_states;
BEGIN
    PERFORM outbox._start_managing_stream(stream);
    PERFORM outbox._check_given('relation', relation);
    SELECT * INTO state FROM outbox._live_states t WHERE t.stream = $1;
    -- Writers are locked out only once the wait for the sink is over.
    IF outbox._has_undelivered(state, relation) THEN
        RETURN false;
    ELSIF NOT pg_has_role(outbox._caller()::oid, outbox._owner(relation)::oid, 'USAGE') THEN
        RETURN true;
    END IF;
    PERFORM outbox._lock_out_writers(relation);
    RETURN NOT outbox._has_undelivered(state, relation);
END $$;

CREATE FUNCTION outbox.is_delivered(stream text, relation regclass) RETURNS boolean
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.is_delivered IS
    'Whether a stream has settled all events of an outbox; if so, its owner keeps writers out until the commit';

-- What is dropped, and then made again under the same name, is no longer the source's.
CREATE FUNCTION outbox._forget_declaration() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF tg_argv[0] <> 'table' THEN
        DELETE FROM outbox._declarations WHERE kind = tg_argv[0] AND name = OLD.name;
    ELSIF NOT EXISTS (SELECT FROM outbox._outboxes WHERE relation = OLD.relation) THEN
        DELETE FROM outbox._declarations WHERE relation = OLD.relation;
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION outbox._is_declared(relation regclass) RETURNS boolean
LANGUAGE sql STABLE RETURN EXISTS (SELECT FROM outbox._declarations d WHERE d.relation = $1);

CREATE TRIGGER forget_declaration AFTER DELETE ON outbox._streams
    FOR EACH ROW EXECUTE FUNCTION outbox._forget_declaration('stream');
CREATE TRIGGER forget_declaration AFTER DELETE ON outbox._publishers
    FOR EACH ROW EXECUTE FUNCTION outbox._forget_declaration('publisher');
-- Deferred, because altering a registration also deletes its row for a moment.
CREATE CONSTRAINT TRIGGER forget_declaration AFTER DELETE ON outbox._outboxes INITIALLY DEFERRED
    FOR EACH ROW WHEN (outbox._is_declared(OLD.relation)) EXECUTE FUNCTION outbox._forget_declaration('table');
ALTER TABLE outbox._streams ENABLE ALWAYS TRIGGER forget_declaration;
ALTER TABLE outbox._publishers ENABLE ALWAYS TRIGGER forget_declaration;
ALTER TABLE outbox._outboxes ENABLE ALWAYS TRIGGER forget_declaration;
