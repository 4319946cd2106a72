-- The delete of an aggregate has only its root's row. A filter must not take what that lacks for a mismatch, and
-- decoding can read only the registry. So these triggers keep the names in outbox._outboxes.delete_lacks.

-- It stays as it is once the aggregate is dropped, for the deletes that the outbox still holds.
CREATE FUNCTION outbox._note_omitted_members(root regclass, type text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    most_bytes CONSTANT int := 800; -- the registry's row must fit in a page
BEGIN
    UPDATE outbox._outboxes o SET delete_lacks = omitted.members
    FROM outbox._captures c,
         LATERAL (SELECT json_agg(member ORDER BY place)::text FROM outbox._aggregate_children a
                  WHERE (a.relation, a.event_type, a.parent) = (root, type, root)) children (members),
         LATERAL (SELECT CASE WHEN c.query IS NOT NULL OR octet_length(children.members) > most_bytes THEN '*'
                              ELSE children.members END) omitted (members)
    WHERE (c.relation, c.event_type, c.outbox) = (root, type, o.relation)
      AND o.delete_lacks IS DISTINCT FROM omitted.members;
END $$;

CREATE FUNCTION outbox._follow_omitted_members() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A subscriber gets the column with its row, and copies the three tables at the same time.
    IF EXISTS (SELECT FROM pg_stat_get_subscription(NULL) WHERE pid = pg_backend_pid()) THEN
        RETURN NULL;
    ELSIF tg_table_name = '_outboxes' THEN
        PERFORM outbox._note_omitted_members(NEW.source, NEW.event_type);
    ELSIF tg_op = 'DELETE' THEN
        PERFORM outbox._note_omitted_members(OLD.relation, OLD.event_type);
    ELSE
        PERFORM outbox._note_omitted_members(NEW.relation, NEW.event_type);
    END IF;
    RETURN NULL;
END $$;

-- A dump of 0.1.0 loads the three tables in any order.
CREATE TRIGGER note_omitted_members AFTER INSERT ON outbox._outboxes
    FOR EACH ROW WHEN (NEW.source IS NOT NULL) EXECUTE FUNCTION outbox._follow_omitted_members();
CREATE TRIGGER note_omitted_members AFTER INSERT OR UPDATE ON outbox._captures
    FOR EACH ROW EXECUTE FUNCTION outbox._follow_omitted_members();
CREATE TRIGGER note_omitted_members AFTER INSERT OR UPDATE OR DELETE ON outbox._aggregate_children
    FOR EACH ROW EXECUTE FUNCTION outbox._follow_omitted_members();
ALTER TABLE outbox._outboxes ENABLE ALWAYS TRIGGER note_omitted_members;
ALTER TABLE outbox._captures ENABLE ALWAYS TRIGGER note_omitted_members;
ALTER TABLE outbox._aggregate_children ENABLE ALWAYS TRIGGER note_omitted_members;
