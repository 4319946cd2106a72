-- A restore turns the labels of 46_labels.sql back into configuration.
--
-- A dump sets a label right after it creates the table, when other tables are still missing. So the label waits
-- for the trigger that every outbox has, which a dump creates after all tables, rows and keys. A CDC table has no
-- trigger and names no other table, and is adopted at once.
--
-- A table's owner can write any label. One that the command's role could not have declared is removed, so that it
-- does not reach a dump which a superuser restores.

-- `object` with the OID of each table that it names. NULL where a table is missing.
CREATE FUNCTION outbox._with_table_oids(object jsonb, VARIADIC members text[]) RETURNS jsonb
LANGUAGE sql STABLE
RETURN object || (SELECT jsonb_object_agg(member, to_regclass(object ->> member)::oid) FROM unnest(members) member);

CREATE FUNCTION outbox._parse_label(labelled regclass) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    declaration jsonb;
BEGIN
    declaration := outbox._label(labelled);
    IF jsonb_typeof(declaration -> 'outbox') IS DISTINCT FROM 'object'
       OR declaration @? 'strict $.** ? (@.type() == "array") [*] ? (@.type() == "null" || @.type() == "array")' THEN
        RAISE invalid_text_representation;
    END IF;
    RETURN declaration;
EXCEPTION WHEN data_exception THEN
    PERFORM outbox._fail('22023', format('the pg_outbox label of table %s is not a declaration', labelled),
                         'pg_outbox writes these labels itself. Use the functions in schema outbox.');
END $$;

-- The same as the creating functions ask.
CREATE FUNCTION outbox._may_declare(role oid, labelled regclass, declaration jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN outbox._is_admin(role) AND NOT EXISTS (
        SELECT FROM (SELECT labelled
                     UNION ALL SELECT to_regclass(declaration #>> '{outbox,source}')
                     UNION ALL SELECT to_regclass(child ->> 'child') FROM jsonb_array_elements(declaration -> 'children') child
                     UNION ALL SELECT relation FROM outbox._outboxes
                               WHERE generated AND declaration @> '{"outbox": {"generated": true}}'
                                 AND replace(event_type, '{op}', 'created')
                                     = replace(declaration #>> '{outbox,event_type}', '{op}', 'created')
                    ) named (relation)
        WHERE NOT pg_has_role(role, outbox._owner(relation)::oid, 'USAGE'));
END $$;

CREATE FUNCTION outbox._adopt_outbox(labelled regclass, declared jsonb) RETURNS outbox._outboxes
LANGUAGE plpgsql AS $$
DECLARE
    entry outbox._outboxes := jsonb_populate_record(NULL::outbox._outboxes, outbox._with_table_oids(declared, 'source'));
BEGIN
    entry.relation := labelled;
    -- A copy of an outbox does not take the place of the original.
    IF entry.generated IS NOT TRUE
       OR EXISTS (SELECT FROM outbox._outboxes WHERE (source, event_type) = (entry.source, entry.event_type)) THEN
        entry.source := NULL;
    END IF;
    IF entry.cdc THEN
        entry := outbox._with_cdc_settings(entry, '{"generated": false, "append_only": false, "retention": null}');
        PERFORM outbox._lock_table(labelled, 'ShareRowExclusiveLock');
    ELSE
        entry.operations := outbox._checked_operations(entry.operations);
        PERFORM outbox._check_outbox_columns(entry);
    END IF;
    -- The streams are not counted: a restore may have yet to load them, and retention waits for that.
    PERFORM outbox._store_outbox(entry);
    PERFORM outbox._outboxes_changed();
    RETURN entry;
END $$;

-- What the creating functions ensure, and a writer's backend relies on.
CREATE FUNCTION outbox._check_adopted(capture outbox._captures) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._check_user_table(member, 'be captured') FROM outbox._captured_tables(capture) member;
    PERFORM outbox._check_columns(capture.relation, 'its label', capture.columns::text[]),
            outbox._check_columns(capture.relation, 'its label', capture.key_columns::text[]),
            outbox._check_generated_outbox(capture.outbox);
    PERFORM outbox._fail('22023', format('the pg_outbox label of table %s contradicts itself', capture.outbox),
                         'pg_outbox writes these labels itself. Use the functions in schema outbox.')
    WHERE cardinality(capture.columns) IS DISTINCT FROM cardinality(capture.payload_names)
       OR NOT starts_with(capture.trigger_name, outbox._trigger_prefix())
       OR capture.aggregate AND capture.key_columns = '{}'
       OR EXISTS (
           WITH RECURSIVE reached (member) AS (
               SELECT capture.relation WHERE capture.aggregate
               UNION SELECT child FROM outbox._children(capture) JOIN reached ON parent = reached.member)
           SELECT FROM outbox._children(capture)
           WHERE child = capture.relation OR child NOT IN (TABLE reached) OR link_columns = '{}'
              OR NOT starts_with(trigger_name, outbox._trigger_prefix())
              OR cardinality(link_columns) <> cardinality(parent_columns)
              OR cardinality(columns) <> cardinality(payload_names));
END $$;

CREATE FUNCTION outbox._adopt_capture(entry outbox._outboxes, declaration jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    identity jsonb := jsonb_build_object('relation', entry.source::oid, 'event_type', entry.event_type,
                                         'outbox', entry.relation::oid);
    capture outbox._captures := jsonb_populate_record(NULL::outbox._captures, declaration -> 'capture' || identity);
    children outbox._aggregate_children[] := ARRAY(
        SELECT jsonb_populate_record(NULL::outbox._aggregate_children,
                                     outbox._with_table_oids(child, 'child', 'parent') || identity)
        FROM jsonb_array_elements(declaration -> 'children') child);
BEGIN
    IF capture.relation IS NULL OR EXISTS (SELECT FROM unnest(children) WHERE child IS NULL)
       OR capture.query IS NOT NULL AND (outbox._query_function(capture.query) IS NULL
                                         OR NOT starts_with(capture.query, 'query of aggregate ')
                                         OR capture.query IN (SELECT name FROM outbox._queries)) THEN
        RAISE WARNING 'outbox % is restored without the capture of table %', entry.relation,
                      declaration #>> '{outbox,source}'
            USING DETAIL = 'One of its tables or its query is missing, or has another outbox.',
                  HINT = 'Dump them together, with schema outbox, or create the capture again.';
        RETURN;
    END IF;
    INSERT INTO outbox._queries
    SELECT capture.query, format('aggregate "%s"', capture.event_type),
           'Call outbox.alter_aggregate() or outbox.drop_aggregate() first.', outbox._owner(capture.relation)
    WHERE capture.query IS NOT NULL;
    INSERT INTO outbox._captures SELECT capture.*;
    INSERT INTO outbox._aggregate_children SELECT * FROM unnest(children);
    PERFORM outbox._check_adopted(capture);
END $$;

-- After `role` has set the label of a table, or created an outbox's trigger on it.
CREATE FUNCTION outbox._adopt(labelled regclass, role oid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    declaration jsonb;
    entry outbox._outboxes;
BEGIN
    PERFORM outbox._lock_configuration();
    IF outbox._label(labelled) IS NULL OR labelled IN (SELECT relation FROM outbox._outboxes) THEN
        PERFORM outbox._write_label(labelled);
        RETURN;
    END IF;
    declaration := outbox._parse_label(labelled);
    IF NOT outbox._may_declare(role, labelled, declaration) THEN
        RAISE WARNING 'table % does not become an outbox, because role % may not declare it', labelled, role::regrole
            USING HINT = 'Restore as a superuser, or as a role of outbox.grant_admin() that owns all its tables.';
        PERFORM outbox._set_label(labelled, NULL);
    ELSIF declaration @> '{"outbox": {"cdc": true}}'
          OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = labelled AND tgfoid = 'outbox.keep_deleted_row'::regproc) THEN
        entry := outbox._adopt_outbox(labelled, declaration -> 'outbox');
        PERFORM outbox._adopt_capture(entry, declaration) WHERE declaration ? 'capture';
    END IF;
END $$;

CREATE FUNCTION outbox._after_label_or_trigger(role oid) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    PERFORM outbox._adopt(coalesce(tgrelid, objid), role)
    FROM pg_event_trigger_ddl_commands() LEFT JOIN pg_trigger t ON object_type = 'trigger' AND t.oid = objid
    WHERE object_type = 'table' OR tgfoid = 'outbox.keep_deleted_row'::regproc AND outbox._label(tgrelid) IS NOT NULL;
END $$;

-- A logical subscriber gets its tables from a schema-only dump, and then the same rows again from its publisher.
-- The trigger's arguments are the columns of the key.
CREATE FUNCTION outbox._skip_adopted() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    is_adopted boolean;
BEGIN
    EXECUTE format('SELECT EXISTS (SELECT FROM %s WHERE %s)', tg_relid::regclass,
                   (SELECT string_agg(format('%1$I = ($1).%1$I', name), ' AND ') FROM unnest(tg_argv) name))
    INTO is_adopted USING NEW;
    RETURN CASE WHEN NOT is_adopted THEN NEW END;
END $$;

CREATE TRIGGER skip_adopted BEFORE INSERT ON outbox._outboxes
    FOR EACH ROW EXECUTE FUNCTION outbox._skip_adopted(relation);
CREATE TRIGGER skip_adopted BEFORE INSERT ON outbox._captures
    FOR EACH ROW EXECUTE FUNCTION outbox._skip_adopted(relation, event_type);
CREATE TRIGGER skip_adopted BEFORE INSERT ON outbox._aggregate_children
    FOR EACH ROW EXECUTE FUNCTION outbox._skip_adopted(relation, event_type, child);
CREATE TRIGGER skip_adopted BEFORE INSERT ON outbox._queries
    FOR EACH ROW EXECUTE FUNCTION outbox._skip_adopted(name);
ALTER TABLE outbox._outboxes ENABLE REPLICA TRIGGER skip_adopted;
ALTER TABLE outbox._captures ENABLE REPLICA TRIGGER skip_adopted;
ALTER TABLE outbox._aggregate_children ENABLE REPLICA TRIGGER skip_adopted;
ALTER TABLE outbox._queries ENABLE REPLICA TRIGGER skip_adopted;
