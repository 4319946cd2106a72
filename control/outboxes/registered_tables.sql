-- Outbox tables that the application made itself.

-- The registry's row for a table that the caller owns, or nulls. Locks the configuration.
CREATE FUNCTION outbox._registration(relation regclass, required boolean) RETURNS outbox._outboxes
LANGUAGE plpgsql AS $$
DECLARE
    entry outbox._outboxes;
BEGIN
    PERFORM outbox._start_managing(relation);
    SELECT * INTO entry FROM outbox._outboxes o WHERE o.relation = $1;
    IF entry.generated THEN
        PERFORM outbox._fail('42809',
            format('%s is the generated outbox of event type "%s"', relation, entry.event_type),
                             'Use outbox.alter_event_type() or outbox.drop_event_type().');
    ELSIF required AND NOT FOUND THEN
        PERFORM outbox._fail('42704', format('table %s is not a registered outbox', relation),
                             'The view outbox.event_types lists them.');
    END IF;
    RETURN entry;
END $$;

CREATE FUNCTION outbox._check_kind(stored outbox._outboxes, cdc boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    kind text := CASE WHEN stored.cdc THEN 'cdc' ELSE 'table' END;
BEGIN
    IF stored.relation IS NOT NULL AND coalesce(stored.cdc, false) <> cdc THEN
        PERFORM outbox._fail('42809', format('table %s is registered by outbox.register_%s()', stored.relation, kind),
                             format('Use outbox.alter_%s(), or call outbox.unregister() first.', kind));
    END IF;
END $$;

-- `entry` with these settings, and with the table's name for an event type if it has no other.
CREATE FUNCTION outbox._with_settings(entry outbox._outboxes, settings jsonb) RETURNS outbox._outboxes
LANGUAGE plpgsql AS $$
BEGIN
    entry := jsonb_populate_record(entry, settings);
    entry.operations := outbox._checked_operations(entry.operations);
    entry.header_columns := nullif(entry.header_columns, '{}');
    IF entry.event_type IS NULL AND entry.type_column IS NULL THEN
        SELECT regexp_replace(relname, '^[.-]|[^A-Za-z0-9_.-]', '_', 'g') INTO entry.event_type
        FROM pg_class WHERE oid = entry.relation;
    END IF;
    RETURN entry;
END $$;

-- The WAL lacks a large value that an update leaves as it is, unless it has the old row. The server refuses the updates
-- of such a table where a publication lists its columns, so there decoding must rely on the table to keep the value.
CREATE FUNCTION outbox._check_logs_updates(entry outbox._outboxes) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    members regclass[] := ARRAY(SELECT outbox._self_and_descendants(entry.relation));
BEGIN
    PERFORM outbox._fail('55000',
        format('outbox %s sends updated rows, but the WAL would not hold their unchanged large values', entry.relation),
        format('It needs: ALTER TABLE %s REPLICA IDENTITY FULL;', member))
    FROM unnest(members) member JOIN pg_class ON oid = member
    WHERE relreplident <> 'f' AND (relkind = 'r' OR member = entry.relation AND 'delete' <> ALL (entry.operations))
      AND NOT EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = ANY (members) AND prattrs IS NOT NULL);
END $$;

CREATE FUNCTION outbox._save_registration(entry outbox._outboxes) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    -- A stream may then give up its slot, which alone has the events of the rows that were deleted until now.
    frees_slots boolean := entry.append_only AND NOT outbox._allows_data_loss()
        AND EXISTS (SELECT FROM outbox._outboxes WHERE relation = entry.relation AND NOT append_only);
BEGIN
    PERFORM outbox._check_user_table(entry.relation, 'be an outbox');
    PERFORM outbox._require_delivered(entry.relation, rows_only => false) WHERE frees_slots;
    -- The rows of a transaction that is already writing would never be decoded as events.
    PERFORM outbox._lock_out_writers(entry.relation);
    PERFORM outbox._require_delivered(entry.relation, rows_only => false) WHERE frees_slots;
    -- What 0.1.0 registered without it is in the way of no other change.
    PERFORM outbox._check_logs_updates(entry)
    WHERE 'update' = ANY (entry.operations)
      AND NOT EXISTS (SELECT FROM outbox._outboxes WHERE relation = entry.relation AND 'update' = ANY (operations));
    PERFORM outbox._save_outbox(entry);
END $$;

CREATE FUNCTION outbox._table_settings(
    event_type text, id_column text, payload_column text, key_column text, type_column text, time_column text,
    order_column text, header_columns text[], operations text[], append_only boolean, retention interval,
    purge_uncovered boolean)
RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object(
    'event_type', event_type, 'id_column', id_column, 'payload_column', payload_column, 'key_column', key_column,
    'type_column', type_column, 'time_column', time_column, 'order_column', order_column,
    'header_columns', header_columns, 'operations', operations, 'append_only', append_only, 'retention', retention,
    'purge_uncovered', purge_uncovered);

CREATE FUNCTION outbox._register_table(
    relation regclass, event_type text, id_column text, payload_column text, key_column text, type_column text,
    time_column text, order_column text, header_columns text[], operations text[], append_only boolean,
    retention interval, purge_uncovered boolean, replace boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    stored outbox._outboxes := outbox._registration(relation, false);
    wanted outbox._outboxes;
BEGIN
    PERFORM outbox._check_kind(stored, false);
    wanted.relation := relation;
    wanted.generated := false;
    wanted := outbox._with_settings(wanted, outbox._table_settings(
        event_type, id_column, payload_column, key_column, type_column, time_column, order_column, header_columns,
        operations, append_only, retention, purge_uncovered));
    IF stored.relation IS NOT NULL AND replace IS NOT TRUE THEN
        PERFORM outbox._check_same(format('outbox %s', relation), to_jsonb(stored), to_jsonb(wanted));
    ELSIF to_jsonb(stored) IS DISTINCT FROM to_jsonb(wanted) THEN
        PERFORM outbox._save_registration(wanted);
    END IF;
END $$;

CREATE FUNCTION outbox.register_table(
    relation regclass, event_type text DEFAULT NULL, id_column text DEFAULT 'id', payload_column text DEFAULT 'payload',
    key_column text DEFAULT NULL, type_column text DEFAULT NULL, time_column text DEFAULT NULL,
    order_column text DEFAULT NULL, header_columns text[] DEFAULT NULL, operations text[] DEFAULT '{insert}',
    append_only boolean DEFAULT false, retention interval DEFAULT NULL, purge_uncovered boolean DEFAULT false,
    replace boolean DEFAULT false)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.register_table IS 'Adopts an existing table as an outbox';

CREATE FUNCTION outbox._alter_table(
    relation regclass, event_type text, id_column text, payload_column text, key_column text, type_column text,
    time_column text, order_column text, header_columns text[], operations text[], append_only boolean,
    retention interval, purge_uncovered boolean, reset text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    stored outbox._outboxes := outbox._registration(relation, true);
BEGIN
    PERFORM outbox._check_kind(stored, false);
    PERFORM outbox._save_registration(outbox._with_settings(stored, outbox._alterations(
        outbox._table_settings(event_type, id_column, payload_column, key_column, type_column, time_column,
                               order_column, header_columns, operations, append_only, retention, purge_uncovered),
        reset, '{"id_column": "id", "operations": ["insert"], "append_only": false, "purge_uncovered": false}')));
END $$;

CREATE FUNCTION outbox.alter_table(
    relation regclass, event_type text DEFAULT NULL, id_column text DEFAULT NULL, payload_column text DEFAULT NULL,
    key_column text DEFAULT NULL, type_column text DEFAULT NULL, time_column text DEFAULT NULL,
    order_column text DEFAULT NULL, header_columns text[] DEFAULT NULL, operations text[] DEFAULT NULL,
    append_only boolean DEFAULT NULL, retention interval DEFAULT NULL, purge_uncovered boolean DEFAULT NULL,
    reset text[] DEFAULT NULL)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.alter_table IS 'Changes how the rows of a registered table become events';

CREATE FUNCTION outbox._unregister(relation regclass, if_exists boolean, force boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- to_regclass() gives NULL for a table that is gone.
    IF relation IS NULL AND if_exists THEN
        RETURN;
    ELSIF (outbox._registration(relation, if_exists IS NOT TRUE)).relation IS NULL THEN
        PERFORM outbox._notice(format('table %s is not a registered outbox, skipping', relation));
    ELSE
        PERFORM outbox._forget_outbox(relation, force);
    END IF;
END $$;

CREATE FUNCTION outbox.unregister(relation regclass, if_exists boolean DEFAULT false, force boolean DEFAULT false)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.unregister IS
    'Makes a registered outbox an ordinary table again; force does so although events are undelivered';
