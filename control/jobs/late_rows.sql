-- Refuses a publisher whose windows would be published before their rows are written.
--
-- A session stamps a column without time zone by its own clock. At 12:00 UTC, one in New York writes 07:00. Read as
-- UTC, that row belongs to a window that was published five hours ago.

-- Whether a query compares $1 or $2 with a timestamp or date column, with no AT TIME ZONE on either side.
CREATE FUNCTION outbox._compares_local_times(tree pg_node_tree) RETURNS boolean
LANGUAGE c STRICT STABLE AS 'MODULE_PATHNAME', 'outbox_compares_local_times';

-- Whether it compares one date with the time of day of both bounds.
CREATE FUNCTION outbox._compares_date_with_time(tree pg_node_tree) RETURNS boolean
LANGUAGE c STRICT STABLE AS 'MODULE_PATHNAME', 'outbox_compares_date_with_time';

CREATE FUNCTION outbox._query_tree(p outbox._publishers) RETURNS pg_node_tree
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT prosqlbody FROM pg_proc WHERE oid = outbox._query_function(p.stored_query));
END $$;

-- In summer or in winter, by more than `delay`. AT TIME ZONE would read some values of the setting, such as -5, with the
-- other sign.
CREATE FUNCTION outbox._is_behind_utc(zone text, delay interval) RETURNS boolean
LANGUAGE plpgsql STRICT SET TimeZone = 'UTC' AS $$
BEGIN
    PERFORM set_config('TimeZone', zone, true);
    RETURN least(extract(timezone FROM now()), extract(timezone FROM now() + interval '6 months'))
           < -extract(epoch FROM delay);
END $$;

-- The zones that sessions of this database start with, by the settings of the server, the database and any role.
CREATE FUNCTION outbox._configured_time_zones() RETURNS SETOF text
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
        WITH settings AS (
            SELECT setrole, substring(setting FROM '=(.*)') AS zone FROM pg_db_role_setting, unnest(setconfig) setting
            WHERE setdatabase IN (0, outbox._this_database()) AND setting ILIKE 'timezone=%')
        SELECT zone FROM settings
        UNION
        SELECT setting FROM pg_file_settings
        WHERE lower(name) = 'timezone' AND applied AND NOT EXISTS (SELECT FROM settings WHERE setrole = 0);
END $$;

-- A configured zone, or one of `other_zones`, whose sessions' rows the publisher would miss. NULL if there is none.
CREATE FUNCTION outbox._zone_of_missed_rows(p outbox._publishers, other_zones text[]) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    IF p.time_zone <> 'UTC' OR p.end_at < now() - interval '1 day'
       OR outbox._compares_local_times(outbox._query_tree(p)) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT min(zone) FROM unnest(other_zones || ARRAY(SELECT outbox._configured_time_zones())) zone
            WHERE outbox._is_behind_utc(zone, p.delay));
END $$;

CREATE FUNCTION outbox._refuse_local_times(p outbox._publishers) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- This plainest case is refused in a zone ahead of UTC too, whose rows would wait for hours.
    IF p.time_zone = 'UTC'
       AND (extract(timezone FROM now()), extract(timezone FROM now() + interval '6 months')) <> (0, 0)
       AND EXISTS (SELECT FROM outbox._called_functions(outbox._query_tree(p)) called JOIN pg_proc ON oid = called
                   WHERE proname ~ '^timestamp(_[lg][te]_timestamptz|tz_[lg][te]_timestamp)$')
    THEN
        PERFORM outbox._fail('22023',
            format('publisher "%s" would read a timestamp without time zone as UTC, but this session''s time zone is "%s"',
                   p.name, current_setting('TimeZone')),
            format('If the column holds local time, add time_zone => %L. If it holds UTC, compare it with '
                   '$1 AT TIME ZONE ''UTC'' and $2 AT TIME ZONE ''UTC''.', current_setting('TimeZone')));
    END IF;
    -- pg_outbox apply sets UTC for its transaction, so the zone that the session started with counts too.
    PERFORM outbox._fail('22023',
        format('publisher "%s" would read a column without time zone as UTC, and miss the rows of sessions in time zone "%s"',
               p.name, zone),
        format('Name the column''s zone in the query, which may be ''UTC''. Compare a timestamp as "column AT TIME ZONE %1$L", '
               'and a date with "(bound::timestamptz AT TIME ZONE %1$L)::date".', zone))
    FROM outbox._zone_of_missed_rows(p, (SELECT ARRAY[setting, reset_val] FROM pg_settings WHERE name = 'TimeZone')) zone
    WHERE zone IS NOT NULL;
END $$;

-- In "day >= $1 AND day < $2", a date stands for its first moment. The window that has it must not be published before
-- the day is over.
CREATE FUNCTION outbox._publishes_days_early(p outbox._publishers) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN outbox._compares_date_with_time(outbox._query_tree(p))
       AND p.delay < interval '1 day' AND (p.end_at < now() - interval '1 day') IS NOT TRUE
       AND (p.schedule ~ '^(0 +0 |@(daily|weekly|monthly|yearly))') IS NOT TRUE
       AND NOT (p.whole_windows AND p.step = date_trunc('day', p.step)
                AND (p.start_at AT TIME ZONE p.time_zone)::time = '00:00');
END $$;

-- A table that the query names and another server writes to, if the publisher has no delay. Its rows are stamped there
-- and arrive later, and the watermark knows only this server's transactions.
CREATE FUNCTION outbox._unawaited_table(p outbox._publishers) RETURNS regclass
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT min(refobjid) FROM pg_depend
            WHERE (classid, objid, refclassid)
                  = ('pg_proc'::regclass, outbox._query_function(p.stored_query), 'pg_class'::regclass)
              AND p.delay = interval '0' AND (p.end_at < now() - interval '1 day') IS NOT TRUE
              AND refobjid IN (SELECT outbox._ancestors(remote)::oid
                               FROM (SELECT srrelid FROM pg_subscription_rel
                                     UNION ALL SELECT ftrelid FROM pg_foreign_table) tables (remote)));
END $$;

CREATE FUNCTION outbox._refuse_late_rows(p outbox._publishers) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._fail('22023',
        format('publisher "%s" would publish a date when its day begins, and miss the rows of that day', p.name),
        'Cast the bounds to date, which publishes a day once it is over. For a date that is written in advance, '
        'cast the column to timestamptz.')
    WHERE outbox._publishes_days_early(p);
    PERFORM outbox._fail('22023',
        format('publisher "%s" would miss the rows of table %s that another server commits late', p.name, remote),
        'Give a delay that covers that server''s transactions and any replication lag, such as delay => ''5 minutes''.')
    FROM outbox._unawaited_table(p) remote WHERE remote IS NOT NULL;
END $$;
