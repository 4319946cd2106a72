-- Which event types and outboxes a stream's patterns select.

CREATE FUNCTION outbox._matches(event_type text, patterns text[]) RETURNS boolean
LANGUAGE c STRICT IMMUTABLE AS 'MODULE_PATHNAME', 'outbox_matches';

CREATE FUNCTION outbox._expand_event_type(event_type text, op text) RETURNS text
LANGUAGE c STRICT IMMUTABLE AS 'MODULE_PATHNAME', 'outbox_expand_event_type';

CREATE FUNCTION outbox._may_hold(entry outbox._outboxes, patterns text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (entry).type_column IS NOT NULL
    OR outbox._matches(outbox._expand_event_type((entry).event_type, 'create'), patterns)
    OR outbox._matches(outbox._expand_event_type((entry).event_type, 'update'), patterns)
    OR outbox._matches(outbox._expand_event_type((entry).event_type, 'delete'), patterns)
    OR outbox._matches(outbox._expand_event_type((entry).event_type, 'snapshot'), patterns)
    OR ((entry).generated OR 'truncate' = ANY ((entry).operations))
       AND outbox._matches(outbox._expand_event_type((entry).event_type, 'truncate'), patterns);
