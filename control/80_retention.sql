-- Retention deletes expired rows that every covering stream has delivered, as the outbox's owner.

CREATE VIEW outbox._purgeable AS
    SELECT l.leaf, o.purge_uncovered
    FROM outbox._outboxes o JOIN outbox._leaves l ON l.outbox = o.relation JOIN pg_class c ON c.oid = l.leaf
    WHERE o.retention IS NOT NULL AND c.relkind = 'r'
      AND (o.purge_uncovered
           OR EXISTS (SELECT FROM outbox._horizons h JOIN outbox._live_states USING (stream) WHERE h.leaf = l.leaf));

-- The tables whose last batch failed. The reason may quote a row, so only the log has it.
CREATE TABLE outbox._retention_failures (leaf oid PRIMARY KEY);

CREATE FUNCTION outbox._note_retention_failure(failed oid) RETURNS regclass
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO outbox._retention_failures VALUES (failed) ON CONFLICT DO NOTHING;
    SELECT failed::regclass;
END;

CREATE FUNCTION outbox._has_all_streams() RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM outbox._stream_count c WHERE c.streams <= (SELECT count(*) FROM outbox._streams));

-- Where an outbox holds several event types, SQL for whether some pattern takes a row's.
CREATE FUNCTION outbox._is_covered_sql(entry outbox._outboxes, patterns text[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    event_type text := format('outbox._expand_event_type(%L, %s)', entry.event_type,
                              CASE WHEN entry.generated THEN 'op' ELSE '''create''' END);
BEGIN
    IF entry.purge_uncovered OR entry.type_column IS NULL AND strpos(entry.event_type, '{op}') = 0 THEN
        RETURN 'true';
    ELSIF entry.type_column IS NOT NULL THEN
        -- A cast could be a function of the type's owner.
        event_type := format('coalesce(nullif(concat(%I), ''''), %s)', entry.type_column, event_type);
    END IF;
    RETURN format('outbox._matches(%s, %L)', event_type, patterns);
END $$;

-- A generated outbox is walked by seq, up to the first batch that holds nothing expired. Any other has
-- no index to rely on, and is walked by pages. Each query gives a count and the next cursor.
CREATE FUNCTION outbox._purge_sql(entry outbox._outboxes, leaf regclass, cursor bigint, is_expired text,
                                  is_covered text)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    batch_rows CONSTANT integer := 1000;
    batch_bytes CONSTANT integer := 64 * 1024 * 1024;
    batch_pages CONSTANT integer := 32;
    pages bigint := pg_relation_size(leaf) / current_setting('block_size')::integer;
    first_page bigint := coalesce(cursor, 0);
BEGIN
    IF entry.generated THEN
        RETURN format($sql$
            WITH next AS (
                SELECT ctid AS place, seq, %2$s AS is_expired, %3$s AS is_covered,
                       coalesce(pg_column_size(payload), 0) AS bytes
                FROM ONLY %1$s WHERE seq > %4$L::bigint ORDER BY seq LIMIT %5$s),
            batch AS (
                SELECT * FROM (SELECT *, sum(bytes) OVER (ORDER BY seq) - bytes AS bytes_before FROM next) sized
                WHERE bytes_before < %6$s),
            deleted AS (
                DELETE FROM ONLY %1$s
                WHERE ctid = ANY (ARRAY(SELECT place FROM batch WHERE is_expired AND is_covered)) RETURNING 1)
            SELECT ARRAY[(SELECT count(*) FROM deleted), (SELECT max(seq) FROM batch HAVING bool_or(is_expired))]
        $sql$, leaf, is_expired, is_covered, coalesce(cursor, -9223372036854775807), batch_rows, batch_bytes);
    END IF;
    RETURN format($sql$
        WITH deleted AS (DELETE FROM ONLY %s WHERE ctid >= '(%s,0)' AND ctid < '(%s,0)' AND %s AND %s RETURNING 1)
        SELECT ARRAY[(SELECT count(*) FROM deleted), %L::bigint]
    $sql$, leaf, first_page, first_page + batch_pages, is_expired, is_covered,
           CASE WHEN first_page + batch_pages < pages THEN first_page + batch_pages END);
END $$;

-- One batch. next_cursor is NULL when the pass over the table has ended.
CREATE FUNCTION outbox._purge(purged oid, cursor text, OUT deleted bigint, OUT next_cursor text)
LANGUAGE plpgsql AS $$
DECLARE
    entry outbox._outboxes;
    streams record;
    result bigint[];
BEGIN
    -- A stream that is being created has no horizon to be seen yet.
    LOCK TABLE outbox._configuration IN SHARE MODE NOWAIT;
    DELETE FROM outbox._retention_failures WHERE leaf = purged;
    IF NOT outbox._has_all_streams() THEN
        RETURN; -- a restore has yet to load them
    END IF;
    SELECT o.* INTO entry FROM outbox._outboxes o JOIN outbox._leaves l ON l.outbox = o.relation
    JOIN pg_class c ON c.oid = l.leaf
    WHERE l.leaf = purged;

    -- A stream that is paused, stopped or restored covers the table too. A restore grants access last.
    SELECT count(*) AS count, bool_or(h.horizon IS NULL) AS any_without_horizon, min(h.horizon) AS horizon,
           array_agg(DISTINCT pattern) AS patterns
    INTO streams
    FROM outbox._streams s CROSS JOIN unnest(s.event_types) pattern
    LEFT JOIN outbox._horizons h ON h.stream = s.name AND h.leaf = purged AND h.status <> 'left'
    WHERE h.leaf IS NOT NULL OR outbox._may_hold(entry, s.event_types)
      AND (outbox._may_read(s.owner, entry.relation) OR s.name NOT IN (SELECT stream FROM outbox._live_states));

    IF entry.retention IS NULL OR streams.any_without_horizon OR streams.count = 0 AND NOT entry.purge_uncovered
       OR EXISTS (SELECT FROM outbox._replays WHERE leaf = purged) THEN
        RETURN;
    END IF;
    result := outbox._query_as(outbox._owner(purged), outbox._purge_sql(entry, purged, cursor::bigint,
        concat(format('%I < %L::timestamptz', entry.time_column, now() - entry.retention),
               ' AND outbox._full_xid(xmin) < ' || quote_literal(streams.horizon)),
        outbox._is_covered_sql(entry, streams.patterns)));
    deleted := result[1];
    next_cursor := result[2];
END $$;
