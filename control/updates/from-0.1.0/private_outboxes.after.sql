-- The outboxes of tables with row security get their policy. Grants stay, because streams may depend on them, and
-- outbox.diagnose() names those that pass a table's rules.
SELECT outbox._give_row_security(s.outbox)
FROM outbox._outbox_sources s JOIN pg_class c ON c.oid = s.source WHERE is_owners AND relrowsecurity;

SELECT outbox._hide_quoted_rows()
WHERE EXISTS (SELECT FROM outbox._outboxes JOIN pg_class ON oid = relation WHERE relrowsecurity);
