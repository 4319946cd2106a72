SELECT outbox._note_omitted_members(relation, event_type) FROM outbox._captures WHERE aggregate;
