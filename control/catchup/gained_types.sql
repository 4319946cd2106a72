-- A stream can gain event types of a table that it already carries. A replay then sends their earlier rows.

-- The horizon of a table that holds several event types has passed the rows that the former patterns left out.
-- A request that has not begun will send these types too. The lock keeps the old relay from beginning it.
CREATE FUNCTION outbox._replay_gained_types(stream_name text, former text[]) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    WITH waiting AS MATERIALIZED (
        SELECT leaf FROM outbox._replays
        WHERE stream = stream_name AND requested_at IS NULL AND string_to_array(former_types, ',') <@ former
        FOR UPDATE)
    INSERT INTO outbox._replays (stream, leaf, since, request, former_types)
    SELECT h.stream, h.leaf, '-infinity', (SELECT nextval('outbox._replay_requests')), array_to_string(former, ',')
    FROM outbox._horizons h JOIN outbox._outboxes o ON o.relation = h.outbox
    WHERE h.stream = stream_name AND (o.type_column IS NOT NULL OR strpos(o.event_type, '{op}') > 0)
      AND h.leaf NOT IN (TABLE waiting);
END;

CREATE FUNCTION outbox._awaits_gain(stream_name text, scanned oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM outbox._replays WHERE stream = stream_name AND leaf = scanned AND former_types IS NOT NULL);

-- For a leaf that comes or goes while its outbox awaits a replay of gained types.
CREATE FUNCTION outbox._follow_gains(stream_name text, changed oid, its_outbox oid, new_status text, is_new boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF new_status = 'left' THEN
        -- The replay may never reach its rows, so the WAL must not leave them out.
        UPDATE outbox._horizons h SET widened_at = NULL, former_types = NULL
        FROM outbox._replays r
        WHERE (h.stream, h.leaf) = (stream_name, changed) AND (r.stream, r.leaf) = (h.stream, h.leaf)
          AND r.former_types IS NOT NULL;
    ELSIF is_new AND changed <> its_outbox THEN
        INSERT INTO outbox._replays (stream, leaf, since, request, former_types)
        SELECT stream, changed, since, request, former_types FROM outbox._replays
        WHERE stream = stream_name AND leaf = its_outbox AND requested_at IS NULL FOR UPDATE;
    END IF;
END $$;

-- The rows of gained types wait, like all others, while their table is unreadable.
CREATE VIEW outbox._due_replays AS
    SELECT *, former_types IS NOT NULL AND requested_at IS NOT NULL AS is_begun_gain FROM outbox._replays r
    WHERE former_types IS NULL OR NOT EXISTS (
        SELECT FROM outbox._horizons h WHERE (h.stream, h.leaf, h.status) = (r.stream, r.leaf, 'unreadable'));

-- A gain that has begun goes before a catch-up, whose rows of those types are newer.
CREATE FUNCTION outbox._is_gaining_types(stream_name text) RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM outbox._due_replays WHERE stream = stream_name AND is_begun_gain);

-- A replay of gained types that has not begun will send every row of those types. A scan before it keeps to the
-- other types, or it would overtake that replay's older rows.
CREATE FUNCTION outbox._types_before_gain(stream_name text, scanned oid) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT former_types FROM outbox._replays
        WHERE stream = stream_name AND leaf = scanned AND requested_at IS NULL ORDER BY request LIMIT 1);
