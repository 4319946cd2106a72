-- What outbox.diagnose() finds wrong between a stream and the deletes or truncates of a table. Other misfits (control/streams/stream_fit.sql)
-- show in the stream's status with the first event.

CREATE FUNCTION outbox._misfit_problems() RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
        WITH choosy AS MATERIALIZED (
            SELECT s.name, s.owner, s.event_types, settings
            FROM outbox._streams s JOIN outbox._live_states t ON t.stream = s.name,
                 outbox._stream_settings(s.name) settings
            WHERE s.filter IS NOT NULL OR settings -> 'options' <> '{}'
        ), incomplete AS MATERIALIZED (
            SELECT o AS entry, c AS capture
            FROM outbox._outboxes o LEFT JOIN outbox._captures c ON c.outbox = o.relation
            WHERE EXISTS (TABLE choosy)
              AND (c.aggregate OR o.cdc AND EXISTS (
                       SELECT FROM outbox._members l JOIN pg_class ON oid = l.member
                       WHERE l.outbox = o.relation AND relreplident <> 'f'))
        )
        SELECT DISTINCT 'error', 'stream_misfit', s.name::text COLLATE "default",
               outbox._misfit_message(r, m.message),
               CASE WHEN m.is_of_identity THEN
                        (SELECT string_agg(format('ALTER TABLE %s REPLICA IDENTITY FULL;', member), E'\n'
                                           ORDER BY member)
                         FROM outbox._self_and_descendants((r.entry).relation) member JOIN pg_class ON oid = member
                         WHERE relreplident <> 'f')
                    ELSE '-- ' || m.hint END,
               s.owner::oid
        FROM choosy s JOIN incomplete i ON outbox._may_hold(i.entry, s.event_types),
             outbox._routes(s.name, s.settings, i.entry, i.capture) r,
             outbox._route_ops(r) op,
             LATERAL (SELECT outbox._forecast(r, op) WHERE op = 'delete' OFFSET 0) judged (forecast),
             LATERAL (SELECT * FROM outbox._filter_misfits(r, op, forecast) WHERE forecast ->> 'verdict' = 'lacking'
                      UNION ALL
                      SELECT * FROM outbox._column_misfits(r, outbox._route_needs(r) -> 'columns', true)
                      WHERE is_of_identity AND forecast ->> 'verdict' <> 'no') m;

    RETURN QUERY
        WITH truncating AS MATERIALIZED (
            SELECT o AS entry, c AS capture
            FROM outbox._outboxes o LEFT JOIN outbox._captures c ON c.outbox = o.relation
            WHERE 'truncate' = ANY (o.operations) OR c.arguments ->> 'on_truncate' = 'event'
        ), formats AS MATERIALIZED (
            SELECT s.name, s.owner, s.event_types,
                   outbox._format_needs(coalesce(s.format, outbox._default_format(k.kind)),
                                        s.options - outbox._stream_option_names(), k.kind) AS needs
            FROM outbox._streams s JOIN outbox._live_states t ON t.stream = s.name JOIN outbox._sinks k ON k.name = s.sink
            WHERE s.options <> '{}' AND EXISTS (SELECT FROM truncating WHERE outbox._may_hold(entry, s.event_types))
        )
        SELECT 'error', 'stream_misfit', s.name::text COLLATE "default", outbox._misfit_message(r, m.message),
               '-- ' || m.hint, s.owner::oid
        FROM formats s JOIN truncating t ON outbox._may_hold(t.entry, s.event_types),
             outbox._routes(s.name, outbox._stream_settings(s.name), t.entry, t.capture) r,
             outbox._truncate_misfits(r, s.needs) m
        WHERE s.needs @? '$.columns[*] ? (@.use == "topic")'
          AND 'truncate' IN (SELECT outbox._route_ops(r)) AND outbox._forecast(r, 'truncate') ->> 'verdict' <> 'no';
END $$;
