-- What outbox.diagnose() finds wrong with the TRUNCATE of captured partitions.

-- A partition lacks its TRUNCATE trigger if 0.1.0 captured it, or someone has dropped or disabled it. That matters only
-- where no hook sees the command: for a subscription, and if the library is not preloaded.
CREATE FUNCTION outbox._capture_problems() RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
DECLARE
    truncate_trigger CONSTANT name := '!outbox::truncate';
    lacks_hook CONSTANT boolean := (outbox._obstacle() LIKE '%shared_preload_libraries%') IS TRUE;
BEGIN
    RETURN QUERY
        SELECT 'error', 'missing_trigger', root::text,
               format('a TRUNCATE of one partition of table %s would add no events, since %s of them lack trigger %I',
                      root, count(*), truncate_trigger),
               string_agg(format(E'CREATE OR REPLACE TRIGGER %1$I BEFORE TRUNCATE ON %2$s '
                                 'EXECUTE FUNCTION outbox.capture_change();\nALTER TABLE %2$s ENABLE ALWAYS TRIGGER %1$I;',
                                 truncate_trigger, part), E'\n' ORDER BY part),
               outbox._owner(root)::oid
        FROM (SELECT DISTINCT member AS root, c.oid::regclass AS part
              FROM (SELECT relation, event_type, relation AS member, trigger_name FROM outbox._captures
                    UNION ALL SELECT relation, event_type, child, trigger_name FROM outbox._aggregate_children) captured
              JOIN outbox._captures k USING (relation, event_type)
              JOIN pg_trigger t ON t.tgname = captured.trigger_name AND t.tgparentid <> 0
              JOIN pg_class c ON c.oid = t.tgrelid AND c.relkind <> 'f'
              WHERE coalesce(k.arguments ->> 'on_truncate' <> 'ignore', k.aggregate OR 'delete' = ANY (k.operations))
                AND (lacks_hook AND t.tgenabled IN ('O', 'A')
                     OR t.tgenabled IN ('A', 'R') AND c.oid IN (SELECT srrelid FROM pg_subscription_rel))
                AND member IN (SELECT pg_partition_ancestors(c.oid))
                AND NOT EXISTS (SELECT FROM pg_trigger
                                WHERE (tgrelid, tgname) = (c.oid, truncate_trigger) AND tgenabled IN ('A', t.tgenabled))
             ) lacking
        GROUP BY root;
END $$;
