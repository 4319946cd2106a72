-- What DDL means for the children of aggregates. The event triggers that watch over captures call these.

CREATE FUNCTION outbox._refuse_for_child(action text, needed outbox._aggregate_children) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._fail('2BP01',
        format('cannot %s, because aggregate "%s" of table %s needs it', action, needed.event_type, needed.relation),
        format('Choose other children first: SELECT outbox.alter_aggregate(%L, %L, children => ...);',
               needed.relation, needed.event_type));
END $$;

-- It takes the lock that the command is about to take, but not for a role that the command will refuse.
CREATE FUNCTION outbox._before_key_change(changed regclass, name name, actor oid) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    keyed record;
BEGIN
    FOR keyed IN
        SELECT relation, event_type FROM outbox._captures
        WHERE relation = changed AND aggregate AND name = ANY (key_columns)
        UNION ALL
        SELECT relation, event_type FROM outbox._aggregate_children WHERE child = changed AND name = ANY (link_columns)
    LOOP
        EXIT WHEN NOT pg_has_role(actor, outbox._owner(changed)::oid, 'USAGE');
        PERFORM outbox._lock_table(changed, 'AccessExclusiveLock');
        PERFORM outbox._emit_pending_changes(keyed.relation, keyed.event_type);
    END LOOP;
END $$;

CREATE FUNCTION outbox._child_column_renamed(old_name name, new_name name) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._aggregate_children
    SET columns = array_replace(columns, old_name, new_name),
        link_columns = array_replace(link_columns, old_name, new_name),
        order_columns = array_replace(order_columns, old_name, new_name)
    WHERE old_name = ANY (columns || link_columns || order_columns)
      AND NOT outbox._has_column(child, old_name) AND outbox._has_column(child, new_name);

    UPDATE outbox._aggregate_children SET parent_columns = array_replace(parent_columns, old_name, new_name)
    WHERE old_name = ANY (parent_columns)
      AND NOT outbox._has_column(parent, old_name) AND outbox._has_column(parent, new_name);
END $$;

CREATE FUNCTION outbox._child_column_dropped(changed regclass, name name) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._refuse_for_child(format('drop column "%s" of table %s', name, changed), c)
    FROM outbox._aggregate_children c
    WHERE child = changed AND name = ANY (link_columns) OR parent = changed AND name = ANY (parent_columns);

    UPDATE outbox._aggregate_children
    SET columns = array_remove(columns, name), order_columns = array_remove(order_columns, name),
        payload_names = array_remove(payload_names, payload_names[array_position(columns, name)])
    WHERE child = changed AND name = ANY (columns || order_columns);
END $$;

-- After the aggregates of dropped roots are gone.
CREATE FUNCTION outbox._children_dropped(tables oid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._refuse_for_child(format('drop the table of "%s"', member), c)
    FROM outbox._aggregate_children c WHERE child = ANY (tables);
END $$;

-- The aggregates that have one of these tables.
CREATE FUNCTION outbox._aggregates_of(tables regclass[]) RETURNS SETOF outbox._captures
LANGUAGE sql STABLE ROWS 1 AS $$
    SELECT * FROM outbox._captures a
    WHERE aggregate
      AND relation = ANY (tables || ARRAY(SELECT relation FROM outbox._aggregate_children WHERE child = ANY (tables)))
      AND (relation = ANY (tables) OR (relation, event_type) IN (
          SELECT relation, event_type FROM outbox._aggregate_children WHERE child = ANY (tables)))
$$;
