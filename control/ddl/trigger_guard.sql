-- Keeps the TRIGGER and REFERENCES privileges from being a way to act as a table's owner. pg_outbox inserts into an
-- outbox, deletes from it and evaluates predicates as the owner. So a role that could put a trigger on an outbox, or a
-- cascading foreign key to it, would have its own code run with the owner's privileges.
--
-- The checks are STABLE, so that they read with the snapshot that outbox._check_latest() gives them.

-- Refuses an outbox on which our inserts or retention's deletes would fire another role's code. A trigger does not
-- record who made it, and may be older than the outbox, so it is judged by the owner of what it runs.
-- `part` narrows the check to one partition, with its own.
CREATE FUNCTION outbox._check_fired_triggers(checked regclass, part regclass DEFAULT NULL) RETURNS void
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off
SET enable_hashjoin = off SET enable_mergejoin = off AS $$
DECLARE
    on_insert CONSTANT int := 4; -- bits in pg_trigger.tgtype
    on_delete CONSTANT int := 8;
    fired record;
BEGIN
    FOR fired IN
        SELECT member, outbox._owner(member) AS owner, t.tgname, t.tgisinternal, t.tgfoid::regprocedure AS function,
               k.conname, k.conrelid::regclass AS referrer,
               coalesce(outbox._owner(k.conrelid), p.proowner::regrole) AS author,
               t.tgqual IS NOT NULL AND (NOT o.generated OR t.tgparentid <> 0) AS has_unknown_condition
        FROM outbox._outboxes o
        CROSS JOIN outbox._self_and_descendants(coalesce(part, checked)) member
        JOIN pg_trigger t ON t.tgrelid = member
        JOIN pg_proc p ON p.oid = t.tgfoid
        -- Before PostgreSQL 18, the AFTER triggers of a table that a delete cascades to run as the deleter.
        LEFT JOIN pg_constraint k ON k.oid = t.tgconstraint AND k.confrelid = member AND k.confdeltype IN ('c', 'n', 'd')
        WHERE o.relation = checked
          AND (o.generated AND t.tgtype & on_insert <> 0 OR o.retention IS NOT NULL AND t.tgtype & on_delete <> 0)
        ORDER BY member, t.tgname
    LOOP
        IF fired.has_unknown_condition THEN
            PERFORM outbox._fail('42501',
                format('outbox %s would run the WHEN clause of trigger "%s" on %s as role %s',
                       checked, fired.tgname, fired.member, fired.owner),
                'Any role with the TRIGGER privilege could have written it. Move the condition into the function.');
        ELSIF pg_has_role(fired.author::oid, fired.owner::oid, 'USAGE') THEN
            CONTINUE;
        ELSIF fired.tgisinternal AND fired.referrer IS NOT NULL THEN
            PERFORM outbox._fail('42501',
                format('retention of outbox %s would change table %s of role %s', checked, fired.referrer, fired.author),
                format('Its triggers would run as role %s. Use foreign key "%s" without an ON DELETE action, '
                       'or do without retention.', fired.owner, fired.conname));
        ELSIF NOT fired.tgisinternal THEN
            PERFORM outbox._fail('42501',
                format('outbox %s would run trigger "%s" on %s with more privileges than its function''s owner has',
                       checked, fired.tgname, fired.member),
                format('Drop the trigger, or give the table and function %s the same owner.', fired.function));
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION outbox._check_new_trigger(target regclass, name name, role oid) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- The constraint marks a generated outbox that a schema-only dump left unregistered. OFFSET keeps the planner from
    -- reading all outboxes into a hash table.
    outboxes regclass[] := ARRAY(
        SELECT related_table FROM outbox._ancestors_and_descendants(target) related_table
        WHERE EXISTS (SELECT FROM outbox._outboxes WHERE relation = related_table OFFSET 0)
           OR 'outbox_event_check' IN (SELECT conname FROM pg_constraint WHERE conrelid = related_table));
BEGIN
    PERFORM outbox._fail('42501', format('must be owner of table %s to create trigger "%s"', guarded, name), hint)
    FROM (SELECT related_table, format('Names that start with "%s" are for captures.', outbox._trigger_prefix())
          FROM outbox._ancestors_and_descendants(target) related_table WHERE starts_with(name, outbox._trigger_prefix())
          UNION ALL
          SELECT member, 'The triggers of an outbox run with its owner''s privileges.'
          FROM unnest(ARRAY(SELECT * FROM outbox._self_and_descendants(target)) || outboxes) member WHERE outboxes <> '{}'
         ) tables (guarded, hint)
    WHERE NOT pg_has_role(role, outbox._owner(guarded)::oid, 'USAGE')
    ORDER BY (SELECT relispartition FROM pg_class WHERE oid = guarded), guarded;
END $$;

-- After the command, when its tables are locked and no name has to be looked up again. `role` ran it.
CREATE FUNCTION outbox._check_triggers(role oid, attached oid) RETURNS void
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off
SET enable_hashjoin = off SET enable_mergejoin = off AS $$
BEGIN
    PERFORM outbox._check_new_trigger(tgrelid, tgname, role)
    FROM pg_event_trigger_ddl_commands() JOIN pg_trigger t ON object_type = 'trigger' AND t.oid = objid;
    PERFORM outbox._check_fired_triggers(relation, outbox._changed_part(relation, reached))
    FROM outbox._changed_tables(attached),
         LATERAL (SELECT changed
                  UNION SELECT confrelid::regclass FROM pg_constraint WHERE conrelid = changed AND contype = 'f'
                 ) tables (reached),
         outbox._ancestors_and_descendants(reached) related_table
    JOIN outbox._outboxes ON relation = related_table;
END $$;
