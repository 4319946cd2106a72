-- Which streams may run, and why others may not.

CREATE VIEW outbox._live_states AS
    SELECT * FROM outbox._stream_states
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database());

CREATE VIEW outbox._sink_users AS
    SELECT s.name AS sink, r.oid AS role
    FROM outbox._sinks s, pg_roles r
    WHERE r.rolsuper OR EXISTS (SELECT FROM outbox._sink_grants g
                                WHERE g.sink = s.name AND pg_has_role(r.oid, g.role::oid, 'USAGE'));

-- The names of the options in which something is masked.
CREATE FUNCTION outbox._masked_options(options jsonb) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY(SELECT key FROM jsonb_each_text(options) WHERE strpos(value, '********') > 0 ORDER BY key COLLATE "C");

-- The sinks that have come without their secrets, by a dump or a subscription.
CREATE VIEW outbox._missing_secrets AS
    SELECT k.name AS sink, array_agg(option ORDER BY option COLLATE "C") AS options
    FROM outbox._sinks k, unnest(outbox._masked_options(k.options)) option
    WHERE NOT EXISTS (SELECT FROM pg_user_mapping JOIN pg_foreign_server s ON s.oid = umserver,
                                  pg_options_to_table(umoptions)
                      WHERE srvname = 'pg_outbox' AND umuser = 0 AND option_name = k.name
                        AND option_value::jsonb ? option)
    GROUP BY k.name;

-- Each stream with its state, and why it must not run, if there is a reason beyond a pause.
CREATE VIEW outbox._stream_overview AS
    SELECT s.*, t.slot_name, t.skip_id, t.skip_reason, t.delivered, t.filtered, t.dead_lettered, t.skipped,
           CASE WHEN t.stream IS NULL THEN
                    format('the stream was restored or copied from another database. To send every row in '
                           'its outboxes, run SELECT outbox.resume_stream(%L)', s.name)
                WHEN t.gap IS NOT NULL THEN
                    concat(t.stop_reason || '. Also, ', outbox._with_resumption(
                        t.gap || CASE WHEN t.slot_is_ready THEN ' and ends at ' || t.slot_start
                                      ELSE ', and grows until a new slot is made' END, s.name))
                WHEN t.stop_reason IS NOT NULL THEN t.stop_reason
                WHEN EXISTS (TABLE outbox._new_copy) THEN outbox._with_resumption((TABLE outbox._new_copy), s.name)
                WHEN NOT EXISTS (SELECT FROM pg_roles WHERE oid = s.owner) THEN
                    format('its owner was dropped. Name another with SELECT outbox.alter_stream(%L, owner => ...)',
                           s.name)
                WHEN NOT EXISTS (SELECT FROM outbox._sink_users u WHERE u.sink = s.sink AND u.role = s.owner) THEN
                    format('its owner may not use its sink. A superuser can run SELECT outbox.grant_sink(%L, %L)',
                           s.sink, s.owner)
                ELSE (SELECT format('its sink was restored without the secret of %s. A superuser can give it with '
                                    'outbox.alter_sink(%L, ...)', array_to_string(m.options, ', '), s.sink)
                      FROM outbox._missing_secrets m WHERE m.sink = s.sink)
           END AS stop_reason
    FROM outbox._streams s LEFT JOIN outbox._live_states t ON t.stream = s.name;

CREATE FUNCTION outbox._stream_of(slot text) RETURNS text
LANGUAGE sql STABLE RETURN (SELECT stream FROM outbox._stream_states WHERE slot_name = slot);

CREATE FUNCTION outbox._find_sink(name text) RETURNS outbox._sinks
LANGUAGE plpgsql AS $$
DECLARE
    sink outbox._sinks;
BEGIN
    SELECT * INTO sink FROM outbox._sinks s WHERE s.name = $1;
    IF NOT FOUND THEN
        PERFORM outbox._fail_missing('sink', name,
                                     ARRAY(SELECT u.sink FROM outbox._sink_users u WHERE u.role = outbox._caller()));
    END IF;
    RETURN sink;
END $$;

CREATE FUNCTION outbox._require_sink(sink text, role regrole) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._find_sink(sink);
    IF NOT EXISTS (SELECT FROM outbox._sink_users u WHERE (u.sink, u.role) = ($1, $2::oid)) THEN
        PERFORM outbox._fail('42501', format('role %s may not stream to sink "%s"', role, sink),
                             format('A superuser can allow it: SELECT outbox.grant_sink(%L, %L);', sink, role));
    END IF;
END $$;
