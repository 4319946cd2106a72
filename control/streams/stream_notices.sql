-- Settings of a stream that are allowed, but seldom meant: a pattern that matches nothing, and topics that part the
-- events of one key.

-- Each type that an outbox declares, with the op that gives it.
CREATE VIEW outbox._declared_types AS
    SELECT o.relation, op, outbox._expand_event_type(o.event_type, op) AS event_type
    FROM outbox._outboxes o,
         -- A generated outbox is only inserted into. Its rows name their own op.
         unnest(CASE WHEN NOT o.generated THEN array_replace(o.operations, 'insert', 'create')
                     ELSE coalesce((SELECT array_agg(DISTINCT replace(operation, 'insert', 'create'))
                                    FROM outbox._captures k, unnest(k.operations) operation
                                    WHERE k.relation = o.source AND k.outbox = o.relation),
                                   CASE WHEN strpos(o.event_type, '{op}') > 0 THEN '{create,update,delete}'::text[]
                                        ELSE '{create}' END) END) op
    WHERE o.event_type IS NOT NULL;

-- `*` cannot be mistyped.
CREATE VIEW outbox._unmatched_patterns AS
    SELECT DISTINCT s.name AS stream, pattern
    FROM outbox._streams s, unnest(s.event_types) pattern
    WHERE pattern <> '*' AND NOT EXISTS (SELECT FROM outbox._outboxes o WHERE outbox._may_hold(o, ARRAY[pattern]));

-- The nearest pattern that matches something; NULL if there is no outbox.
CREATE FUNCTION outbox._nearest_pattern(pattern text) RETURNS text
LANGUAGE sql STABLE
RETURN nullif(outbox._nearest_name(pattern, ARRAY(
    SELECT DISTINCT CASE WHEN strpos(pattern, '*') > 0 THEN regexp_replace(event_type, '[.][^.]*$', '.*')
                         ELSE event_type END
    FROM outbox._declared_types ORDER BY 1)), '');

CREATE FUNCTION outbox._note_unmatched_patterns(stream_name text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    unmatched text;
BEGIN
    FOR unmatched IN SELECT pattern FROM outbox._unmatched_patterns WHERE stream = stream_name ORDER BY 1 LOOP
        PERFORM outbox._notice(format('pattern "%s" of stream "%s" matches no event type', unmatched, stream_name),
            concat('Did you mean "' || outbox._nearest_pattern(unmatched) || '"? ',
                   'An outbox that is created later joins by itself.'));
    END LOOP;
END $$;

-- Whether the format chooses topics by the table or by a column, as Debezium does, in place of the default topic.
CREATE FUNCTION outbox._has_format_topics(s outbox._streams) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (s).topic = '{event_type}' AND (s).options ?| CASE (s).format
    WHEN 'debezium' THEN '{topic_prefix,topic.prefix}'::text[]
    ELSE '{compat,route_column,route.by.field,route_topic,route.topic.replacement}' END;

-- The tables whose keyed events a stream sends to more than one topic: all, or just `wanted`. `topics` is NULL where a
-- column names them.
CREATE FUNCTION outbox._split_tables(s outbox._streams, wanted regclass) RETURNS TABLE (relation regclass, topics text[])
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT coalesce(o.source, o.relation), array_agg(DISTINCT route.topic COLLATE "C")
    FROM outbox._outboxes o JOIN outbox._declared_types t USING (relation) JOIN pg_class c ON c.oid = o.relation
    JOIN pg_namespace n ON n.oid = c.relnamespace,
         LATERAL (SELECT replace(replace(replace(replace((s).topic, '{event_type}', t.event_type), '{op}', t.op),
                                         '{schema}', n.nspname), '{table}', c.relname)) route (topic)
    WHERE (wanted IS NULL OR coalesce(o.source, o.relation) = wanted)
      AND o.type_column IS NULL AND outbox._matches(t.event_type, (s).event_types)
      AND CASE WHEN o.generated OR o.cdc THEN o.key_columns IS DISTINCT FROM '{}' ELSE o.key_column IS NOT NULL END
    GROUP BY 1 HAVING count(DISTINCT route.topic COLLATE "C") > 1
    UNION ALL
    SELECT o.relation, NULL FROM outbox._outboxes o
    WHERE (wanted IS NULL OR o.relation = wanted)
      AND o.type_column IS NOT NULL AND o.key_column IS NOT NULL AND strpos((s).topic, '{event_type}') > 0
      AND array_to_string((s).event_types, ',') ~ '[*?,]';
END;

CREATE FUNCTION outbox._note_split_tables(s outbox._streams, wanted regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    split record;
BEGIN
    IF outbox._has_format_topics(s) THEN
        RETURN;
    END IF;
    FOR split IN SELECT * FROM outbox._split_tables(s, wanted) t ORDER BY t.relation::text LOOP
        PERFORM outbox._notice(
            format('stream "%s" sends the events of %s to several topics, with no order among them', s.name, split.relation),
            'To keep the events of a key in order, give the stream a topic without {event_type} and {op}.',
            detail => coalesce('The topics are ' || array_to_string(split.topics, ', ') || '.',
                               'Each type in its type_column has a topic of its own.'));
    END LOOP;
END $$;

-- For an outbox that comes after its streams. Those that the caller may not see are left out.
CREATE FUNCTION outbox._note_splitting_streams(entry outbox._outboxes) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._note_split_tables(s, coalesce(entry.source, entry.relation))
    FROM outbox._streams s
    WHERE outbox._may_hold(entry, s.event_types) AND pg_has_role(outbox._caller()::oid, s.owner::oid, 'USAGE')
    ORDER BY s.name;
END $$;
