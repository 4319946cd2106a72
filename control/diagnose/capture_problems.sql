-- What outbox.diagnose() finds wrong with the TRUNCATE of captured partitions.

-- A subscription's worker runs no command that the library could see, and a partition inherits no TRUNCATE trigger.
CREATE FUNCTION outbox._capture_problems() RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
        SELECT 'error', 'disabled_trigger', c.oid::regclass::text,
               format('a subscription writes to partition %s, where its TRUNCATE would add no "%s" events',
                      c.oid::regclass, k.event_type),
               format(E'CREATE TRIGGER %1$I BEFORE TRUNCATE ON %2$s EXECUTE FUNCTION outbox.capture_change();\n'
                      'ALTER TABLE %2$s ENABLE ALWAYS TRIGGER %1$I;', t.tgname || ':truncate', c.oid::regclass),
               c.relowner
        FROM (SELECT relation, event_type, relation AS member, trigger_name FROM outbox._captures
              UNION ALL SELECT relation, event_type, child, trigger_name FROM outbox._aggregate_children) captured
        JOIN outbox._captures k USING (relation, event_type)
        JOIN pg_trigger t ON t.tgname = captured.trigger_name AND t.tgparentid <> 0 AND t.tgenabled IN ('A', 'R')
        JOIN pg_class c ON c.oid = t.tgrelid
        WHERE coalesce(k.arguments ->> 'on_truncate' <> 'ignore', k.aggregate OR 'delete' = ANY (k.operations))
          AND c.oid IN (SELECT srrelid FROM pg_subscription_rel) AND member IN (SELECT pg_partition_ancestors(c.oid))
          AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = t.tgname || ':truncate');
END $$;
