-- What outbox.diagnose() finds wrong with the server.
--
-- A fix is SQL that people paste. So it quotes every name, and its comments hold none. It names the schema of each
-- function, since others may own one that is a closer match.

CREATE FUNCTION outbox._utc_text(moment timestamptz) RETURNS text
LANGUAGE sql STABLE RETURN to_char(moment AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS "UTC"');

-- Escapes control characters in quoted names and values. A terminal would obey them, and could erase an opening quote.
CREATE FUNCTION outbox._pasteable(fix text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    token text;
    lead_in text;
    pasteable text := '';
BEGIN
    FOR token IN SELECT (regexp_matches(fix, $re$--[^\n]*|"(?:[^"]|"")*"|E?'(?:[^']|'')*'|.$re$, 'g'))[1] LOOP
        IF token ~ $re$^E?["'].*[\x01-\x1f\x7f]$re$ THEN
            lead_in := CASE WHEN starts_with(token, '"') THEN chr(92) ELSE chr(92) || 'u' END;
            -- A literal that has a backslash is an escape string already.
            token := CASE left(token, 1) WHEN '"' THEN 'U&' || replace(token, chr(92), repeat(chr(92), 2))
                                         WHEN 'E' THEN token ELSE 'E' || token END;
            FOR code IN 1..127 LOOP
                CONTINUE WHEN code BETWEEN 32 AND 126;
                token := replace(token, chr(code), lead_in || lpad(to_hex(code), 4, '0'));
            END LOOP;
        END IF;
        pasteable := pasteable || token;
    END LOOP;
    RETURN pasteable;
END $$;

CREATE TYPE outbox._problem AS (
    severity text, -- error: events do not flow, or are being missed. warning: anything else
    problem  text,
    object   text,
    message  text,
    fix      text,
    owner    oid   -- who may see it beside pg_monitor; NULL for what concerns everyone
);

CREATE FUNCTION outbox._library_version() RETURNS text
LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'outbox_library_version';

CREATE FUNCTION outbox._setting_problem(severity text, problem text, setting text, value text, message text)
RETURNS SETOF outbox._problem LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT severity, problem, $3, message,
           format(E'ALTER SYSTEM SET %s = %s;\n%s', $3, value,
                  CASE context WHEN 'postmaster' THEN '-- Then restart the server.'
                               ELSE 'SELECT pg_catalog.pg_reload_conf();' END),
           NULL::oid
    FROM pg_settings WHERE name = $3;
END;

CREATE FUNCTION outbox._list_entries(list text) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY(SELECT coalesce(replace(entry[1], '""', '"'), rtrim(entry[2]))
             FROM regexp_matches(list, '"((?:[^"]|"")+)"|([^", ][^,]*)', 'g') entry);

-- A list of libraries for ALTER SYSTEM, with pg_outbox. It keeps entries that still wait for a restart.
CREATE FUNCTION outbox._with_our_library(setting_name text) RETURNS text
LANGUAGE sql
RETURN (SELECT string_agg(quote_literal(entry), ', ')
        FROM unnest(array_remove(outbox._list_entries(coalesce(
                 (SELECT setting FROM pg_file_settings WHERE name = setting_name ORDER BY seqno DESC LIMIT 1),
                 current_setting(setting_name))), 'pg_outbox') || 'pg_outbox'::text) entry);

-- Slots from which a client such as pg_recvlogical reads this database's events.
CREATE VIEW outbox._client_slots AS
    SELECT slot_name FROM pg_replication_slots
    WHERE plugin = 'pg_outbox' AND database = current_database() AND slot_name !~ '^pg_outbox_[0-9]+_';

-- In bytes; NULL if there is no limit.
CREATE FUNCTION outbox._max_retained_wal() RETURNS bigint
LANGUAGE sql STABLE RETURN nullif(pg_size_bytes(current_setting('outbox.max_retained_wal', true)), -1);

CREATE FUNCTION outbox._setting_problems() RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
DECLARE
    has_streams boolean := EXISTS (TABLE outbox._streams);
    has_clients boolean := EXISTS (TABLE outbox._client_slots);
    plugins text := (SELECT setting FROM pg_settings WHERE name = 'output_plugin_libraries');
    unbounded text;
BEGIN
    IF current_setting('wal_level') <> 'logical' THEN
        RETURN QUERY SELECT * FROM outbox._setting_problem('error', 'wal_level', 'wal_level', 'logical',
            format('wal_level is %s, so no event can be read from the WAL', current_setting('wal_level')));
    END IF;
    IF outbox._obstacle() LIKE '%shared_preload_libraries%' THEN
        RETURN QUERY SELECT * FROM outbox._setting_problem(
            CASE WHEN has_clients AND NOT has_streams AND NOT EXISTS (TABLE outbox._live_jobs)
                 THEN 'warning' ELSE 'error' END,
            'not_preloaded', 'shared_preload_libraries', outbox._with_our_library('shared_preload_libraries'),
            'pg_outbox is not preloaded, so streams, publishers, backfills and retention do not run');
    ELSIF NOT current_setting('outbox.enabled')::boolean THEN
        RETURN QUERY SELECT * FROM outbox._setting_problem('error', 'disabled', 'outbox.enabled', 'on',
            'outbox.enabled is off, so nothing runs. Leave it so if this is a copy of a cluster that still publishes');
    END IF;
    -- Streams do not need it, and older minor versions do not have it.
    IF plugins IS NOT NULL AND 'pg_outbox' <> ALL (outbox._list_entries(plugins))
       AND (has_clients OR NOT has_streams) THEN
        RETURN QUERY SELECT * FROM outbox._setting_problem(CASE WHEN has_clients THEN 'error' ELSE 'warning' END,
            'plugin_not_allowed', 'output_plugin_libraries', outbox._with_our_library('output_plugin_libraries'),
            'output_plugin_libraries lacks pg_outbox, so clients such as pg_recvlogical are refused. '
            'Streams do not need it');
    END IF;
    unbounded := CASE
        WHEN has_clients THEN 'a client of the plugin that stops reading'
        WHEN outbox._max_retained_wal() IS NULL THEN 'a stream that cannot deliver'
        WHEN EXISTS (SELECT FROM outbox._stream_states t
                     WHERE stream IN (SELECT stream FROM outbox._live_states) AND outbox._need_of_wal(t) IS NOT NULL)
            THEN 'a stream that can neither deliver nor recover from its rows' END;
    -- A limit below what some slot keeps already would invalidate that slot.
    IF current_setting('max_slot_wal_keep_size') = '-1' AND unbounded IS NOT NULL THEN
        RETURN QUERY SELECT * FROM outbox._setting_problem('warning', 'unbounded_wal', 'max_slot_wal_keep_size',
            (SELECT format('''%sGB''', greatest(10, ceil(2 * max(
                        CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END
                        - restart_lsn) / 2 ^ 30)))
             FROM pg_replication_slots),
            format('max_slot_wal_keep_size is unlimited, so %s keeps WAL until the disk is full. '
                   'Choose what the disk can spare; it applies to every slot', unbounded));
    END IF;
END $$;

CREATE FUNCTION outbox._capacity_problems() RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
DECLARE
    spare CONSTANT integer := 2;
    most_slots integer := current_setting('max_replication_slots');
    most_workers integer := current_setting('max_worker_processes');
    slots bigint := (SELECT count(*) FROM (SELECT slot_name::text FROM pg_replication_slots
                                           UNION SELECT slot_name FROM outbox._live_states) wanted);
    relays bigint := (SELECT count(*) FROM outbox._assignments WHERE runnable);
    job_workers bigint := least((SELECT count(*) FROM outbox._live_jobs), 1);
    -- This database's own workers count whether they run or not.
    workers bigint := 2 + relays + job_workers + (
        SELECT count(*) FROM pg_stat_activity
        WHERE backend_type = 'logical replication launcher'
           OR starts_with(backend_type, 'pg_outbox ') AND datname <> current_database());
BEGIN
    IF slots > most_slots THEN
        RETURN QUERY SELECT * FROM outbox._setting_problem('error', 'too_few_slots', 'max_replication_slots',
            (slots + spare)::text,
            format('max_replication_slots is %s, but streams and other consumers need %s', most_slots, slots));
    END IF;
    -- Other extensions' workers cannot be counted, but show in what they leave.
    IF outbox._obstacle() IS NULL AND relays + job_workers > 0
       AND (workers > most_workers OR outbox._scheduler_is_starved()
            OR EXISTS (SELECT FROM outbox.status WHERE last_error LIKE 'no background worker is free%')
            OR EXISTS (SELECT FROM outbox._live_jobs HAVING count(worker_pid) = 0
                                                        AND min(due_at) < clock_timestamp() - interval '30s')) THEN
        RETURN QUERY SELECT * FROM outbox._setting_problem('error', 'too_few_workers', 'max_worker_processes',
            (greatest(workers, most_workers + 1 + (SELECT count(*) FROM outbox.status
                                                   WHERE state = 'starting' AND relay_pid IS NULL)) + spare)::text,
            format('max_worker_processes is %s, which leaves no worker for some stream, publisher or backfill. '
                   'Raise it on standbys first', most_workers));
    END IF;
END $$;

CREATE FUNCTION outbox._installation_problems() RETURNS SETOF outbox._problem
LANGUAGE plpgsql AS $$
DECLARE
    library text := outbox._library_version();
    installed text := (SELECT extversion FROM pg_extension WHERE extname = 'pg_outbox');
BEGIN
    IF installed <> library THEN
        RETURN NEXT ('error', 'version_mismatch', 'pg_outbox',
            format('the library is version %s, but this database has the SQL of version %s', library, installed),
            CASE WHEN library = (SELECT default_version FROM pg_available_extensions WHERE name = 'pg_outbox')
                 THEN 'ALTER EXTENSION pg_outbox UPDATE;'
                 ELSE E'-- Restart the server, which still runs an earlier library. Then:\n'
                      'ALTER EXTENSION pg_outbox UPDATE;' END,
            NULL)::outbox._problem;
    END IF;
    RETURN QUERY
        SELECT 'error', 'disabled_trigger', evtname::text,
               format('event trigger %I is disabled, so pg_outbox does not follow schema changes', evtname),
               format('ALTER EVENT TRIGGER %I ENABLE ALWAYS;', evtname), NULL::oid
        FROM pg_event_trigger JOIN pg_proc p ON p.oid = evtfoid
        WHERE p.pronamespace = 'outbox'::regnamespace AND evtenabled NOT IN ('O', 'A');
    -- ENABLE TRIGGER ALL, which pg_restore --disable-triggers runs, forgets ALWAYS and REPLICA.
    RETURN QUERY
        SELECT CASE WHEN bool_and(tgenabled = 'O') THEN 'warning' ELSE 'error' END, 'disabled_trigger', 'pg_outbox',
               'triggers on the extension''s own tables were disabled, or enabled again in the wrong mode',
               string_agg(format('ALTER TABLE %s %s TRIGGER %I;', c.oid::regclass, action, tgname), E'\n'
                          ORDER BY relname, tgname), NULL::oid
        FROM pg_class c JOIN pg_trigger ON tgrelid = c.oid JOIN pg_proc p ON p.oid = tgfoid
        JOIN (VALUES ('O', 'ENABLE'), ('R', 'ENABLE REPLICA'), ('A', 'ENABLE ALWAYS')) wanted (mode, action)
          ON mode = CASE WHEN tgname IN ('ignore_replicated', 'skip_adopted') THEN 'R'
                         WHEN tgisinternal
                              OR tgname IN ('check_streams', 'follow_loading', 'follow_sources',
                                            'follow_changed_sources', 'review_swaps')
                             THEN 'O'
                         ELSE 'A' END
        WHERE relnamespace = 'outbox'::regnamespace AND (tgisinternal OR pronamespace = relnamespace)
          AND tgenabled::text <> mode
        HAVING count(*) > 0;
END $$;
