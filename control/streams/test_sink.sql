-- Trying a sink's connection.

-- Asks pg_outbox_sender. Returns {"ok", "message"}, or NULL after the timeout.
CREATE FUNCTION outbox._try_sink(kind text, options text, topic text, timeout_ms integer) RETURNS text
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_try_sink';

CREATE FUNCTION outbox._test_sink(name text, topic text, timeout interval, OUT ok boolean, OUT message text)
LANGUAGE plpgsql AS $$
DECLARE
    sink outbox._sinks := outbox._find_sink(name);
    answer jsonb;
BEGIN
    PERFORM outbox._require_sink(name, outbox._caller());
    PERFORM outbox._check_given('timeout', timeout);
    IF timeout NOT BETWEEN interval '1ms' AND interval '10min' THEN
        PERFORM outbox._fail('22023', format('timeout "%s" is out of range', timeout), 'Use 1ms to 10min.');
    ELSIF octet_length(topic) NOT BETWEEN 1 AND 1000 THEN
        PERFORM outbox._fail('22023', format('invalid topic "%s"', left(topic, 100)),
                             'Use 1 to 1000 bytes, or leave it out.');
    END IF;
    SELECT false, format('the sink was restored without the secret of %s', array_to_string(m.options, ', '))
    INTO ok, message FROM outbox._missing_secrets m WHERE m.sink = $1;
    IF FOUND THEN
        RETURN;
    END IF;
    answer := outbox._try_sink(sink.kind, outbox._sink_options(name)::text, coalesce(topic, ''),
                               (1000 * extract(epoch FROM timeout))::integer);
    ok := coalesce((answer -> 'ok')::boolean, false);
    message := coalesce(answer ->> 'message', format('no answer within %s s', trim_scale(extract(epoch FROM timeout))));
END $$;

CREATE FUNCTION outbox.test_sink(name text, topic text DEFAULT NULL, timeout interval DEFAULT '10s',
                                 OUT ok boolean, OUT message text)
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.test_sink IS 'Tries a sink''s connection and credentials, and sends no event';
