-- Tables that are their own outbox: each change is an event.

-- Gives a new partition REPLICA IDENTITY FULL where its outbox needs that. A partition inherits no replica identity,
-- and CREATE TABLE has no way to give one.
CREATE FUNCTION outbox._give_identity(entry outbox._outboxes, partition regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT relkind FROM pg_class WHERE oid = partition) = 'r'
       AND (NOT outbox._logs_key(entry, partition)
            OR (SELECT relreplident FROM pg_class WHERE oid = entry.relation) = 'f') THEN
        PERFORM outbox._run_as(outbox._owner(partition), format('ALTER TABLE %s REPLICA IDENTITY FULL', partition));
    END IF;
END $$;

-- The index of table `changed` may have been the replica identity of that table or of its partitions.
CREATE FUNCTION outbox._after_drop_index(changed regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._check_cdc(o, part)
    FROM outbox._outboxes o, outbox._changed_part(relation, changed) part
    WHERE cdc AND relation = ANY (ARRAY(SELECT outbox._ancestors_and_descendants(changed)))
      AND EXISTS (SELECT FROM outbox._self_and_descendants(part) member JOIN pg_class ON oid = member
                  WHERE relreplident = 'i');
END $$;

CREATE FUNCTION outbox._with_cdc_settings(entry outbox._outboxes, settings jsonb) RETURNS outbox._outboxes
LANGUAGE plpgsql AS $$
DECLARE
    known CONSTANT text[] := '{insert,update,delete,truncate}';
    most_columns CONSTANT int := 32; -- the registry's row must fit in a page
BEGIN
    entry := jsonb_populate_record(entry, settings);
    PERFORM outbox._check_event_type(entry.event_type);
    IF coalesce(cardinality(entry.operations), 0) = 0 THEN
        PERFORM outbox._fail('22023', 'operations must not be empty',
                             'Choose from insert, update, delete and truncate.');
    ELSIF cardinality(entry.key_columns) > most_columns OR array_ndims(entry.key_columns) > 1 THEN
        PERFORM outbox._fail('54000', format('key_columns must be a list of at most %s columns', most_columns),
                             'NULL follows the primary key.');
    END IF;
    PERFORM outbox._check_names('operation', entry.operations, known);
    entry.operations := ARRAY(SELECT operation FROM unnest(known) operation WHERE operation = ANY (entry.operations));
    RETURN entry;
END $$;

CREATE FUNCTION outbox._save_cdc(entry outbox._outboxes) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._check_user_table(entry.relation, 'be registered for CDC');
    PERFORM outbox._lock_out_writers(entry.relation);
    PERFORM outbox._check_columns(entry.relation, 'key_columns', entry.key_columns::text[]);
    PERFORM outbox._fail('55000', message, hint) FROM outbox._key_problem(entry) WHERE message IS NOT NULL;
    -- It would leave to the WAL the rows of updates that are decoded under the old registration.
    PERFORM outbox._fail('55006',
        format('cannot add updates while stream "%s" is taking a snapshot of %s', h.stream, entry.relation),
        'Let it run until outbox.wait_for_delivery() is true.')
    FROM outbox._outboxes o JOIN outbox._coverage h ON h.outbox = o.relation
    JOIN outbox._owed_scans s USING (stream, member)
    WHERE o.relation = entry.relation AND 'update' = ANY (entry.operations) AND 'update' <> ALL (o.operations)
      AND h.status = 'covered' AND s.reason = 'catch_up' AND s.has_boundary;
    PERFORM outbox._save_outbox(entry);
END $$;

CREATE FUNCTION outbox._register_cdc(relation regclass, event_type text, operations text[], key_columns text[],
                                     replace boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    stored outbox._outboxes := outbox._registration(relation, false);
    wanted outbox._outboxes;
BEGIN
    PERFORM outbox._check_kind(stored, true);
    wanted.relation := relation;
    wanted := outbox._with_cdc_settings(wanted, jsonb_build_object(
        'event_type', event_type, 'operations', operations, 'key_columns', key_columns,
        'cdc', true, 'generated', false, 'append_only', false, 'purge_uncovered', false));
    -- A repeated call may differ in `truncate`, which 0.1.0 left out by default and its update adds.
    IF stored.relation IS NOT NULL AND replace IS NOT TRUE
       AND (to_jsonb(stored) - 'operations', array_remove(stored.operations, 'truncate'))
           <> (to_jsonb(wanted) - 'operations', array_remove(wanted.operations, 'truncate')) THEN
        PERFORM outbox._check_same(format('CDC of table %s', relation), to_jsonb(stored), to_jsonb(wanted));
    END IF;
    IF to_jsonb(stored) IS DISTINCT FROM to_jsonb(wanted) THEN
        PERFORM outbox._save_cdc(wanted);
    END IF;
END $$;

CREATE FUNCTION outbox.register_cdc(
    relation regclass, event_type text, operations text[] DEFAULT '{insert,update,delete,truncate}',
    key_columns text[] DEFAULT NULL, replace boolean DEFAULT false)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.register_cdc IS 'Makes each change to a table an event, without a trigger or an outbox';

CREATE FUNCTION outbox._alter_cdc(relation regclass, event_type text, operations text[], key_columns text[],
                                  reset text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    stored outbox._outboxes := outbox._registration(relation, true);
BEGIN
    PERFORM outbox._check_kind(stored, true);
    PERFORM outbox._save_cdc(outbox._with_cdc_settings(stored, outbox._alterations(
        jsonb_build_object('event_type', event_type, 'operations', operations, 'key_columns', key_columns),
        reset, '{"operations": ["insert", "update", "delete", "truncate"]}')));
END $$;

CREATE FUNCTION outbox.alter_cdc(
    relation regclass, event_type text DEFAULT NULL, operations text[] DEFAULT NULL, key_columns text[] DEFAULT NULL,
    reset text[] DEFAULT NULL)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.alter_cdc IS 'Changes how the changes to a table of register_cdc become events';

-- Copies what the debezium format must know of a capture, its key and its renamed columns, into the outbox's row of the
-- registry. Decoding can read the registry, but not outbox._captures.
CREATE FUNCTION outbox._describe_capture() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    most_renames CONSTANT int := 32; -- the registry's row must fit in a page
    is_row boolean := NEW.arguments ->> 'transform' IS NULL AND NEW.arguments ->> 'query' IS NULL
                      AND cardinality(NEW.key_columns) <= 32;
    key name[] := CASE WHEN is_row THEN NEW.key_columns END;
    renamed name[] := (
        SELECT array_agg(name ORDER BY place, side)
        FROM (SELECT * FROM unnest(NEW.columns, NEW.payload_names) WITH ORDINALITY pair (present, former, place)
              WHERE is_row AND present <> former ORDER BY place LIMIT most_renames) pairs,
             unnest(ARRAY[present, former]) WITH ORDINALITY names (name, side));
BEGIN
    UPDATE outbox._outboxes SET key_columns = key, renamed_columns = renamed
    WHERE relation = NEW.outbox AND (key_columns, renamed_columns) IS DISTINCT FROM (key, renamed);
    RETURN NULL;
END $$;

CREATE TRIGGER describe_capture AFTER INSERT OR UPDATE ON outbox._captures
    FOR EACH ROW EXECUTE FUNCTION outbox._describe_capture();
ALTER TABLE outbox._captures ENABLE ALWAYS TRIGGER describe_capture;
