-- An outbox's declaration travels in DDL, as a security label on its table. So a schema-only dump has it, and no
-- dump has it as data, which would collide with it. The label is a copy of the outbox's rows in outbox._outboxes,
-- outbox._captures and outbox._aggregate_children, with tables by name. Only control/ddl/adoption.sql reads it.

-- Today's, whatever the snapshot.
CREATE FUNCTION outbox._label(relation regclass) RETURNS text
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_label';

-- NULL removes it. Does nothing for a table that is gone.
CREATE FUNCTION outbox._set_label(relation regclass, label text) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_set_label';

-- Unlike jsonb_strip_nulls(), it leaves those of nested objects.
CREATE FUNCTION outbox._without_nulls(object jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN (SELECT jsonb_object_agg(key, value) FROM jsonb_each(object) WHERE value <> 'null');

-- NULL for a table that is no outbox.
CREATE FUNCTION outbox._declaration(declared regclass) RETURNS jsonb
LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres SET quote_all_identifiers = off AS $$
BEGIN
    RETURN (
        SELECT outbox._without_nulls(jsonb_build_object(
            'outbox', outbox._without_nulls(to_jsonb(o) - '{relation,delete_lacks}'::text[]),
            'capture', outbox._without_nulls(to_jsonb(c) - '{relation,event_type,outbox}'::text[]),
            'children', (SELECT jsonb_agg(outbox._without_nulls(to_jsonb(a) - '{relation,event_type}'::text[])
                                          ORDER BY place)
                         FROM outbox._aggregate_children a WHERE (a.relation, a.event_type) = (c.relation, c.event_type))))
        FROM outbox._outboxes o LEFT JOIN outbox._captures c ON (c.relation, c.outbox) = (o.source, o.relation)
        WHERE o.relation = declared);
END $$;

-- Two transactions can change different parts of a declaration. They take turns, and the second sees both changes.
CREATE FUNCTION outbox._write_label(declared regclass) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM outbox._lock_as_object(declared);
    PERFORM outbox._check_latest(format('_set_label(%1$L, outbox._declaration(%1$L)::text)', declared::oid));
END $$;

-- After a command that has renamed or moved a table, or renamed a schema. A name that stayed behind could come to
-- mean somebody else's table, so this is for outbox._check_latest().
CREATE FUNCTION outbox._write_labels_after_rename() RETURNS void
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    renamed record;
    tables oid[];
BEGIN
    FOR renamed IN SELECT classid, objid FROM pg_event_trigger_ddl_commands() LOOP
        tables := CASE renamed.classid WHEN 'pg_class'::regclass THEN ARRAY[renamed.objid]
                       ELSE ARRAY(SELECT oid FROM pg_class WHERE relnamespace = renamed.objid) END;
        PERFORM outbox._write_label(relation)
        FROM (SELECT relation FROM outbox._outboxes WHERE source = ANY (tables)
              UNION
              SELECT c.outbox FROM outbox._aggregate_children JOIN outbox._captures c USING (relation, event_type)
              WHERE child = ANY (tables)
              ORDER BY 1) naming;
    END LOOP;
END $$;

CREATE FUNCTION outbox._follow_declaration() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    changed record;
BEGIN
    changed := CASE tg_op WHEN 'DELETE' THEN OLD ELSE NEW END;
    -- A parallel restore of a dump that has these rows loads the three tables at once. The last must see the others.
    PERFORM outbox._lock_as_object('outbox._outboxes') WHERE tg_op = 'INSERT';
    IF tg_table_name = '_outboxes' THEN
        PERFORM outbox._write_label(changed.relation);
    ELSE
        PERFORM outbox._write_label(relation) FROM outbox._outboxes
        WHERE (source, event_type) = (changed.relation, changed.event_type);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER follow_declaration AFTER INSERT OR UPDATE OR DELETE ON outbox._outboxes
    FOR EACH ROW EXECUTE FUNCTION outbox._follow_declaration();
CREATE TRIGGER follow_declaration AFTER INSERT OR UPDATE OR DELETE ON outbox._captures
    FOR EACH ROW EXECUTE FUNCTION outbox._follow_declaration();
CREATE TRIGGER follow_declaration AFTER INSERT OR UPDATE OR DELETE ON outbox._aggregate_children
    FOR EACH ROW EXECUTE FUNCTION outbox._follow_declaration();
ALTER TABLE outbox._outboxes ENABLE ALWAYS TRIGGER follow_declaration;
ALTER TABLE outbox._captures ENABLE ALWAYS TRIGGER follow_declaration;
ALTER TABLE outbox._aggregate_children ENABLE ALWAYS TRIGGER follow_declaration;

-- Without the extension, nothing checks a label, and a dump that has one needs the library.
CREATE FUNCTION outbox._remove_labels() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._set_label(objoid, NULL) FROM pg_seclabel WHERE provider = 'pg_outbox';
END $$;
