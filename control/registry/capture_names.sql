-- Finding a capture, its tables and its triggers.

-- Triggers fire in the order of their names. A change must be captured before another trigger adds to it.
CREATE FUNCTION outbox._trigger_prefix() RETURNS text
LANGUAGE sql IMMUTABLE RETURN '!outbox:';

-- A transform is kept as a predicate that names its function.
CREATE FUNCTION outbox._predicate_kinds() RETURNS text[]
LANGUAGE sql IMMUTABLE RETURN '{condition,update_when,deleted_when,transform}'::text[];

-- The triggers without which a capture would not do what it says.
CREATE FUNCTION outbox._vital_triggers(capture outbox._captures) RETURNS text[]
LANGUAGE sql STABLE
RETURN (capture).trigger_name::text
    || ARRAY(SELECT (capture).trigger_name || ':' || kind FROM unnest((capture).predicates) kind);

CREATE FUNCTION outbox._capture_name(capture outbox._captures) RETURNS text
LANGUAGE sql STABLE
RETURN format('%s "%s" of table %s', CASE WHEN (capture).aggregate THEN 'aggregate' ELSE 'capture' END,
              (capture).event_type, (capture).relation);

CREATE FUNCTION outbox._alter_hint(capture outbox._captures, setting text) RETURNS text
LANGUAGE sql STABLE
RETURN format('Change or reset it first: SELECT outbox.alter_%s(%L, %L, reset => ''{%s}'');',
              CASE WHEN (capture).aggregate THEN 'aggregate' ELSE 'capture' END,
              (capture).relation, (capture).event_type, setting);

CREATE FUNCTION outbox._children(capture outbox._captures) RETURNS SETOF outbox._aggregate_children
LANGUAGE sql STABLE ROWS 3 AS $$
    SELECT * FROM outbox._aggregate_children
    WHERE relation = capture.relation AND event_type = capture.event_type ORDER BY place
$$;

CREATE FUNCTION outbox._captured_tables(capture outbox._captures) RETURNS SETOF regclass
LANGUAGE sql STABLE ROWS 3 AS $$
    SELECT capture.relation UNION ALL SELECT child FROM outbox._children(capture)
$$;

CREATE FUNCTION outbox._refuse_if_captured_into(outbox regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._fail('2BP01', format('cannot drop the outbox of %s', outbox._capture_name(c)),
                         format('First call outbox.drop_capture(%L, %L).', relation, event_type))
    FROM outbox._captures c WHERE c.outbox = $1;
END $$;

-- The capture on a table that the caller owns, or nulls. Locks the configuration.
CREATE FUNCTION outbox._chosen_capture(relation regclass, event_type text, required boolean) RETURNS outbox._captures
LANGUAGE plpgsql AS $$
DECLARE
    capture outbox._captures;
BEGIN
    PERFORM outbox._start_managing(relation);
    PERFORM outbox._check_event_type(event_type);
    SELECT * INTO capture FROM outbox._captures c WHERE c.relation = $1 AND c.event_type = $2;
    IF required AND NOT FOUND THEN
        PERFORM outbox._fail('42704', format('capture "%s" of table %s does not exist', event_type, relation),
                             'The view outbox.captures lists them.');
    END IF;
    RETURN capture;
END $$;
