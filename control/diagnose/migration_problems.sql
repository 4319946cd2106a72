-- What outbox.diagnose() finds after migrations and restores, and how someone decides to do without.

CREATE FUNCTION outbox._migration_problems() RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
        SELECT min(u.severity), 'unsent_changes', m.relation::text,
               format('rows have changed without events of %s: %s%s', m.what,
                      (array_agg(cause ORDER BY u.severity, noted_at DESC))[1],
                      ', and ' || nullif(count(*) - 1, 0) || ' more'),
               E'-- A resend has no deletes, so consumers must forget the rows that it lacks.\n'
               '-- If they need not know, call outbox.dismiss() instead.\n' || outbox._resending_fix(m),
               outbox._owner(m.relation)::oid
        FROM outbox._unsent_changes u
        JOIN outbox._mirrored m ON m.relation = u.relation AND m.source = u.relation
                               AND m.event_type IS NOT DISTINCT FROM u.event_type
        GROUP BY m, m.relation, m.what;

    RETURN QUERY
        SELECT DISTINCT 'error', CASE WHEN column_name IS NULL THEN 'table_replaced' ELSE 'column_replaced' END,
               successor::text, format('%s has replaced one that was used for %s, and nobody has decided about the new one', title, purpose),
               E'-- To do without, call outbox.dismiss() instead.\n' || fix, outbox._owner(successor)::oid
        FROM outbox._swaps WHERE NOT is_settled;

    RETURN QUERY
        SELECT 'error', 'stray_trigger', c.oid::regclass::text,
               format('trigger %I of table %s belongs to no capture, so its changes give no events', tgname, c.oid::regclass),
               format(E'-- The table was restored without its outbox. Create the capture again, or:\nDROP TRIGGER %I ON %s;',
                      tgname, c.oid::regclass), c.relowner
        FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid
        WHERE tgfoid = 'outbox.capture_change'::regproc AND tgparentid = 0 AND tgqual IS NULL AND relpersistence <> 't'
          AND tgtype & 3 = 1 -- AFTER ... FOR EACH ROW
          AND (tgrelid, tgname) NOT IN (SELECT relation::oid, trigger_name FROM outbox._captures
                                        UNION ALL SELECT child::oid, trigger_name FROM outbox._aggregate_children);

    RETURN QUERY
        SELECT 'error', 'stray_trigger', c.oid::regclass::text,
               format('table %s was restored without its declaration, so it is no outbox', c.oid::regclass),
               format(E'-- Restore it with its security label, or declare it again. To do without:\nDROP TRIGGER %I ON %s;',
                      tgname, c.oid::regclass), c.relowner
        FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid
        WHERE tgname = outbox._keeping_trigger()::name AND tgparentid = 0 AND relpersistence <> 't'
          AND tgrelid NOT IN (SELECT relation::oid FROM outbox._outboxes);

    RETURN QUERY
        SELECT 'error', 'missing_query', relation::text,
               format('%s was restored without its query, so writes to its tables fail', outbox._capture_name(k)),
               format('SELECT outbox.alter_aggregate(%L, %L, query => %L);', relation, event_type, arguments ->> 'query'),
               outbox._owner(relation)::oid
        FROM outbox._captures k WHERE query IS NOT NULL AND outbox._query_function(query) IS NULL;

    RETURN QUERY
        SELECT 'error', 'missing_trigger', k.relation::text,
               format('%s lacks trigger %I on %s, so its changes give no events', outbox._capture_name(k), name, source),
               format(E'SELECT outbox.drop_capture(%L, %L);\n%s', k.relation, k.event_type,
                      outbox._capturing_call(k, k.relation::text)),
               outbox._owner(k.relation)::oid
        FROM outbox._captures k,
             LATERAL (SELECT k.relation, unnest(outbox._vital_triggers(k))::name
                      UNION ALL SELECT child, trigger_name FROM outbox._children(k)) needed (source, name)
        WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE (tgrelid, tgname) = (source, name));

    RETURN QUERY
        -- A database that sends nothing, such as one for tests, misses no event.
        SELECT CASE WHEN starts_with(proname, 'query of publisher ')
                         AND (EXISTS (TABLE outbox._streams) OR EXISTS (TABLE outbox._client_slots))
                    THEN 'error' ELSE 'warning' END, 'stray_query',
               proname::text COLLATE "default",
               format('the %s was restored without what runs it', regexp_replace(proname, '~[^~]*$', '')) COLLATE "default",
               format(E'-- A schema-only dump has no publishers. Load the data, create it again, or:\nDROP FUNCTION outbox.%I;',
                      proname) COLLATE "default", NULL::oid
        FROM outbox._stray_queries;
END $$;

CREATE FUNCTION outbox._dismiss(relation regclass) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    count bigint;
BEGIN
    PERFORM outbox._require_admin();
    PERFORM outbox._require_owner(relation);
    WITH changes AS (DELETE FROM outbox._unsent_changes u WHERE u.relation = $1 RETURNING 1),
         swaps AS (DELETE FROM outbox._former_names
                   WHERE ctid = ANY (ARRAY(SELECT location FROM outbox._swaps WHERE successor = $1 AND NOT is_settled))
                   RETURNING 1)
    SELECT count(*) INTO count FROM (TABLE changes UNION ALL TABLE swaps) dismissed;
    RETURN count;
END $$;

CREATE FUNCTION outbox.dismiss(relation regclass) RETURNS bigint
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.dismiss IS
    'Accepts that migrations changed or replaced a table without events; returns how many notes that ends';
