-- 0.1.0 only warned after a TRUNCATE. Now its triggers must see the rows. One that was dropped stays away.
SELECT outbox._create_truncate_trigger(relation, trigger_name, event_type)
FROM (SELECT relation, trigger_name, event_type FROM outbox._captures
      UNION ALL SELECT child, trigger_name, event_type FROM outbox._aggregate_children) captured
WHERE EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relation AND tgname = trigger_name || ':truncate');
