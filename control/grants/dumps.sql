-- pg_dump reads an extension's dumped sequences even for a schema-only dump, which a database's owner may take.
GRANT SELECT ON SEQUENCE outbox._seq, outbox._dead_letter_numbers TO pg_database_owner;

-- Labels are left when the extension goes with something that it depends on. An update writes the true ones anew.
SELECT outbox._remove_labels();
SELECT outbox._set_label(relation, outbox._declaration(relation)::text) FROM outbox._outboxes;
