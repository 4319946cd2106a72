-- A backfill walks the primary key in chunks. Each step locks a range of rows FOR SHARE, emits them and stores the
-- cursor, all in one transaction. A writer that updates one of those rows either commits first, and the chunk sees its
-- version, or waits for the chunk. So a snapshot event never follows a newer change of its row.
--
-- The cursor is a key, kept as an array with the text of each column.

-- Emits the rows of `query`, which is "SELECT * FROM relation ...", as snapshot events of a capture or aggregate.
CREATE FUNCTION outbox._emit_snapshot(relation regclass, event_type text, query text,
                                      OUT rows bigint, OUT events bigint)
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_emit_snapshot';

CREATE FUNCTION outbox._end_backfill(b outbox._backfills, outcome text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._backfills
    SET state = outcome, finished_at = clock_timestamp(), stored_condition = NULL, done_key = NULL, last_key = NULL
    WHERE (relation, event_type) = (b.relation, b.event_type);
    PERFORM outbox._drop_query(b.stored_condition);
END $$;

CREATE TYPE outbox._key_column AS (
    name      name,
    type      text, -- the base type, as a cast needs it, and the collation, which a function's result lacks
    operators text  -- the schema of its index's operators, which search_path would not find
);

-- Describes the table's primary key. `signature` has its columns with their types and collations: if a migration
-- replaces the constraint by one with the same signature, the cursor still holds.
CREATE FUNCTION outbox._key_of(relation regclass, OUT key_constraint oid, OUT signature text,
                               OUT columns outbox._key_column[])
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT k.oid, string_agg(format('%I %s %s', attname, atttypid::regtype, attcollation::regcollation), ', '
                             ORDER BY place),
           array_agg((attname, format_type(outbox._base_type(relation, attname), -1)
                      || coalesce(' COLLATE ' || nullif(attcollation, 0)::regcollation, ''),
                      oprnamespace::regnamespace::text)::outbox._key_column ORDER BY place)
    INTO key_constraint, signature, columns
    FROM pg_constraint k JOIN pg_index ON indexrelid = conindid
    CROSS JOIN unnest(conkey, indclass::oid[]) WITH ORDINALITY key (number, class, place)
    JOIN pg_attribute ON attrelid = conrelid AND attnum = number
    JOIN pg_opclass c ON c.oid = class
    JOIN pg_am a ON a.oid = opcmethod AND amname = 'btree'
    JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 1)
    JOIN pg_operator o ON o.oid = amopopr
    WHERE conrelid = relation AND contype = 'p'
    GROUP BY k.oid;
    IF NOT FOUND THEN
        PERFORM outbox._fail('42P16', format('table %s cannot be backfilled, because it has no primary key', relation),
                             'A backfill reads the table in the order of its primary key, which must be a B-tree.');
    END IF;
END $$;

-- As outbox._rows_as() the table's owner. A capture sees every change, so this sees every row, even if row
-- security is forced.
CREATE FUNCTION outbox._rows_as_owner(relation regclass, query text) RETURNS SETOF record
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_rows_as_owner';

CREATE FUNCTION outbox._key_list(key outbox._key_column[], pattern text DEFAULT '%I') RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT string_agg(format(pattern, name), ', ' ORDER BY ordinality) FROM unnest(key) WITH ORDINALITY);

-- SQL for "key <operator> bound", where the operator is =, > or <=.
CREATE FUNCTION outbox._key_comparison(key outbox._key_column[], operator text, bound text[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    schemas bigint;
    comparison text;
BEGIN
    SELECT count(DISTINCT operators),
           format('(%s) OPERATOR(%s.%s) (%s)', string_agg(format('%I::%s', name, type), ', ' ORDER BY ordinality),
                  min(operators), operator,
                  string_agg(format('%L::%s', bound[ordinality], type), ', ' ORDER BY ordinality))
    INTO schemas, comparison FROM unnest(key) WITH ORDINALITY;
    IF schemas = 1 THEN
        RETURN comparison;
    END IF;
    -- A row comparison names one operator for all its columns, so it cannot serve where their operators are in
    -- different schemas. "(a, b) > (1, 2)" is then spelled out as "a >= 1 AND (a > 1 OR b > 2)".
    RETURN format('(%s AND (%s OR %s))', outbox._key_comparison(key[:1], left(operator, 1) || '=', bound),
                  outbox._key_comparison(key[:1], left(operator, 1), bound),
                  outbox._key_comparison(key[2:], operator, bound[2:]));
END $$;

-- Returns SQL for the keys in (after, up_to]. Leading columns on which both bounds agree are compared by themselves:
-- the range from (7, 100) to (7, 200) becomes "a = 7 AND b > 100 AND b <= 200". With a row comparison an index scan
-- stops only by the first column, and would read all the remaining rows of a = 7.
CREATE FUNCTION outbox._key_range(key outbox._key_column[], after text[], up_to text[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF after IS NULL THEN
        RETURN outbox._key_comparison(key, '<=', up_to);
    ELSIF cardinality(key) > 1 AND after[1] = up_to[1] THEN
        RETURN outbox._key_comparison(key[:1], '=', after) || ' AND '
            || outbox._key_range(key[2:], after[2:], up_to[2:]);
    END IF;
    RETURN outbox._key_comparison(key, '>', after) || ' AND ' || outbox._key_comparison(key, '<=', up_to);
END $$;

-- The key of the first row that `clauses` choose.
CREATE FUNCTION outbox._find_key(relation regclass, key outbox._key_column[], clauses text) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT parts FROM outbox._rows_as_owner(relation, format(
        'SELECT ARRAY[%s] FROM (SELECT %s FROM %s %s LIMIT 1) chosen',
        outbox._key_list(key, 'concat(%I)'), outbox._key_list(key), relation, clauses)) result (parts text[]));
END $$;

-- Returns the key of the nth row in (after, up_to], or NULL if there are fewer.
--
-- Where outbox._key_comparison() has to spell a comparison out, a scan for the keys after (7, 100) would start at the
-- first row of a = 7, for every chunk. So this first looks among the rows that share the cursor's leading columns, with
-- "a = 7 AND b > 100", and fixes fewer columns only if there are not enough of those.
CREATE FUNCTION outbox._nth_key(relation regclass, key outbox._key_column[], after text[], up_to text[], n bigint)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    range text := outbox._key_range(key, after, up_to);
    choice text := format('ORDER BY %s OFFSET %s', outbox._key_list(key), n - 1);
    same text;
    nth text[];
BEGIN
    IF after IS NOT NULL AND (SELECT count(DISTINCT operators) FROM unnest(key)) > 1 THEN
        FOR fixed IN REVERSE cardinality(key) - 1 .. 1 LOOP
            SELECT string_agg(outbox._key_comparison(key[i:i], '=', after[i:i]), ' AND ') INTO same
            FROM generate_series(1, fixed) i;
            nth := outbox._find_key(relation, key, format('WHERE %s AND %s AND %s %s', same,
                outbox._key_comparison(key[fixed + 1:], '>', after[fixed + 1:]), range, choice));
            IF nth IS NOT NULL THEN
                RETURN nth;
            END IF;
        END LOOP;
    END IF;
    RETURN outbox._find_key(relation, key, format('WHERE %s %s', range, choice));
END $$;

-- Returns the query that reads and locks the rows of one chunk. `may_wait` is for a chunk of a single row.
CREATE FUNCTION outbox._chunk_sql(b outbox._backfills, key outbox._key_column[], range text, may_wait boolean)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    condition text;
    locking text;
BEGIN
    IF b.stored_condition IS NOT NULL THEN
        SELECT format(' AND EXISTS (SELECT FROM outbox.%I() wanted (%s) WHERE %s AND %s)', b.stored_condition,
                      outbox._key_list(key), range,
                      string_agg(format('wanted.%1$I::%2$s OPERATOR(%3$s.=) chunk.%1$I::%2$s', name, type, operators),
                                 ' AND '))
        INTO condition FROM unnest(key);
    END IF;
    -- To wait for a row while holding others could deadlock with the application. An aggregate has its own locks.
    SELECT CASE WHEN may_wait THEN 'FOR SHARE OF chunk' ELSE 'FOR SHARE OF chunk NOWAIT' END INTO locking
    FROM outbox._captures c WHERE (c.relation, c.event_type) = (b.relation, b.event_type) AND NOT c.aggregate;
    RETURN format('SELECT * FROM %s chunk WHERE %s%s ORDER BY %s %s',
                  b.relation, range, condition, outbox._key_list(key), locking);
END $$;

-- Returns the size of the next chunk. Writers of a chunk's rows wait for it, so it aims at 50 ms, and at most doubles.
CREATE FUNCTION outbox._next_chunk_rows(chunk_rows integer, took interval) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN greatest(1, chunk_rows * least(2, 0.05 / greatest(extract(epoch FROM took), 0.001)),
                -- What a step costs whatever its size must not shrink it to nothing.
                least(chunk_rows * 2, CASE WHEN took < interval '1s' THEN 100 ELSE 1 END));

CREATE FUNCTION outbox._backfill_chunk(job outbox._jobs) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    b outbox._backfills := (SELECT b FROM outbox._backfills b
                            WHERE (relation, event_type) = (job.relation, job.event_type));
    key record;
    up_to text[];
    scanned bigint := least(job.chunk_rows, b.chunk_size, ceil(b.rows_per_second / 5.0));
    emitted bigint := 0;
    emitting_since timestamptz := clock_timestamp();
    is_last boolean;
BEGIN
    -- Give up on a lock well before deadlock_timeout. A writer that has waited that long looks for a deadlock, and
    -- would be its victim.
    PERFORM set_config('lock_timeout', ceil(least(
        200, 250 * extract(epoch FROM current_setting('deadlock_timeout')::interval)))::text, true);
    PERFORM outbox._lock_table(job.relation, 'AccessShareLock');
    IF NOT EXISTS (SELECT FROM outbox._jobs WHERE id = job.id) THEN
        RETURN;
    END IF;
    key := outbox._key_of(b.relation);
    IF key.key_constraint <> b.key_constraint AND key.signature <> b.key_signature THEN
        PERFORM outbox._fail('55000', format('the primary key of table %s has changed', b.relation),
                             'Call outbox.backfill() with restart => true.');
    END IF;

    IF b.last_key IS NULL THEN
        b.last_key := outbox._find_key(b.relation, key.columns,
                                       'ORDER BY ' || outbox._key_list(key.columns, '%I DESC'));
    END IF;
    IF b.last_key IS NULL THEN
        scanned := 0;
    ELSE
        -- The chunk's upper bound is found first, without locks. The last row that is locked could not serve as the
        -- cursor: a concurrent update may have given it another key, far ahead.
        up_to := outbox._nth_key(b.relation, key.columns, b.done_key, b.last_key, scanned);
        job.chunk_rows := scanned;
        IF up_to IS NULL THEN
            up_to := b.last_key;
            SELECT count INTO scanned FROM outbox._rows_as_owner(b.relation, format(
                'SELECT count(*) FROM %s WHERE %s', b.relation, outbox._key_range(key.columns, b.done_key, up_to)))
                result (count bigint);
        END IF;
        emitting_since := clock_timestamp();
        SELECT snapshot.events INTO emitted FROM outbox._emit_snapshot(b.relation, b.event_type, outbox._chunk_sql(
            b, key.columns, outbox._key_range(key.columns, b.done_key, up_to), job.chunk_rows = 1)) snapshot;
    END IF;

    is_last := up_to IS NOT DISTINCT FROM b.last_key;
    job.chunk_rows := outbox._next_chunk_rows(job.chunk_rows, clock_timestamp() - emitting_since);
    PERFORM outbox._release_job(job, CASE WHEN NOT is_last THEN
        greatest(clock_timestamp(), job.claimed_at + interval '1s' * scanned / b.rows_per_second) END);
    UPDATE outbox._backfills
    SET key_constraint = key.key_constraint, key_signature = key.signature, done_key = up_to, last_key = b.last_key,
        rows_done = rows_done + scanned, events = events + emitted
    WHERE (relation, event_type) = (b.relation, b.event_type);
    IF is_last THEN
        PERFORM outbox._end_backfill(b, 'done');
    END IF;
END $$;
