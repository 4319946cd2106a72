-- Sinks, streams and their progress. A dump holds what users declared, and dead letters. It holds no
-- progress: a restore renumbers transactions and WAL, and must not start publishing by itself.
-- Dumped tables have no foreign keys, because a parallel restore loads them in any order.

-- When this cluster, or the one that it is a standby of, was started from a backup. See pg/cluster_copy.hpp.
CREATE FUNCTION outbox._copied_at() RETURNS timestamptz
LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'outbox_copied_at';

-- One row, which every change of configuration updates. That makes such changes take turns, fails one
-- whose snapshot has missed another, and keeps retention out until it commits.
CREATE TABLE outbox._configuration (
    changed_by xid8,
    copied_at  timestamptz -- the last copy of the cluster for which this database's streams and jobs were stopped
);
INSERT INTO outbox._configuration VALUES (NULL, outbox._copied_at());

CREATE TABLE outbox._sinks (
    name           text COLLATE "C" PRIMARY KEY,
    kind           text NOT NULL,
    -- Both have their secrets masked, once a trigger has moved them out of the first. See control/streams/sink_secrets.sql.
    options        jsonb NOT NULL,
    public_options jsonb NOT NULL
);

CREATE TABLE outbox._sink_grants (
    sink text COLLATE "C",
    role regrole,
    PRIMARY KEY (sink, role)
);

CREATE TABLE outbox._streams (
    name        text COLLATE "C" PRIMARY KEY,
    owner       regrole NOT NULL,
    sink        text COLLATE "C" NOT NULL,
    event_types text[] NOT NULL,
    start       text NOT NULL,
    format      text, -- NULL is the sink's default
    topic       text NOT NULL,
    filter      text,
    on_error    text NOT NULL,
    options     jsonb NOT NULL, -- without "tables", which is outbox._stream_tables
    paused      boolean NOT NULL DEFAULT false,
    revision    bigint NOT NULL DEFAULT 1 -- a relay restarts when it rises
);

-- One row, once there is an outbox. A restore loads tables one by one, and this tells whether streams are to come.
CREATE TABLE outbox._stream_count (streams bigint NOT NULL);

-- Under a publication FOR ALL TABLES, the server refuses to change a table that has no key.
ALTER TABLE outbox._configuration REPLICA IDENTITY FULL;
ALTER TABLE outbox._stream_count REPLICA IDENTITY FULL;

-- By OID, so that an override follows its table through a rename.
CREATE TABLE outbox._stream_tables (
    stream    text COLLATE "C",
    outbox    regclass,
    overrides jsonb NOT NULL,
    PRIMARY KEY (stream, outbox)
);

-- A stream without a row for this database is a restored or copied one, and does not run.
CREATE TABLE outbox._stream_states (
    stream        text COLLATE "C" PRIMARY KEY REFERENCES outbox._streams ON DELETE CASCADE,
    database      oid NOT NULL,
    slot_name     text COLLATE "C" NOT NULL UNIQUE, -- never reused, so it also names this incarnation
    slot_is_ready boolean NOT NULL DEFAULT false,
    slot_start    pg_lsn,
    timeline      text,   -- on which the slot was last inspected; NULL leaves that until the stream runs
    settled_to    pg_lsn, -- every event that committed before is settled. The slot is never moved further
    stop_reason   text,
    settled       text,   -- see engine/settled.hpp
    skip_id       text,
    skip_reason   text,
    rows_scanned  bigint NOT NULL DEFAULT 0,
    delivered     bigint NOT NULL DEFAULT 0,
    filtered      bigint NOT NULL DEFAULT 0,
    dead_lettered bigint NOT NULL DEFAULT 0,
    skipped       bigint NOT NULL DEFAULT 0,
    catalog_xmin  xid,    -- what decoding from settled_to needs
    gap           text,   -- which events a lost slot may have cost, until the stream is resumed
    gives_up_slot boolean NOT NULL DEFAULT false, -- see control/streams/wal_limit.sql
    keeps_slot_to pg_lsn  -- undelivered rows that were deleted before this have no copies
);

-- The outboxes and all their partitions, as of the last change.
CREATE TABLE outbox._leaves (
    leaf   oid PRIMARY KEY,
    outbox oid NOT NULL
);

-- How far a stream has delivered a table. The text columns are boundaries (control/catchup/boundaries.sql).
CREATE TABLE outbox._horizons (
    stream          text COLLATE "C" REFERENCES outbox._stream_states ON DELETE CASCADE,
    leaf            oid,
    outbox          oid NOT NULL,
    admission       bigint GENERATED ALWAYS AS IDENTITY UNIQUE, -- new each time the table joins
    -- unreadable: the owner has lost access. left: no longer wanted, but it may have events in the WAL.
    status          text NOT NULL CHECK (status IN ('covered', 'unreadable', 'left')),
    horizon         xid8,             -- every row of a lower transaction is delivered
    started_at      text,             -- the horizon's: earlier rows are delivered, or not wanted
    pending         boolean NOT NULL, -- a catch-up must send the rows from before these two:
    joined_at       text,
    slot_created_at text,
    file            oid,              -- the table's, before either; a rewrite voids both
    needs_joined_at boolean NOT NULL, -- the relay has passed over this table, so only it can say
    caught_up_to    text,             -- what the WAL has before this is the catch-up's, or not wanted
    awaits_wal      boolean NOT NULL DEFAULT false, -- the catch-up must follow the changes that came before it
    cursor          bytea,            -- see bgworker/catchup/scan_cursor.hpp
    -- The slot was lost during a catch-up. That one is finished first, and another closes the gap.
    must_repeat     boolean NOT NULL DEFAULT false,
    -- The stream has gained event types of this table. Before this, a replay has sent all but the former ones.
    widened_at      text,
    former_types    text,
    -- With status left: the table was not shown to be delivered, so the slot may have events that no row has.
    needs_slot      boolean NOT NULL DEFAULT true,
    PRIMARY KEY (stream, leaf),
    CHECK (NOT (must_repeat AND awaits_wal)) -- the WAL is read only after the repeat
);

CREATE TABLE outbox._replays (
    token        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    stream       text COLLATE "C" NOT NULL REFERENCES outbox._stream_states ON DELETE CASCADE,
    leaf         oid NOT NULL,
    since        timestamptz NOT NULL,
    request      bigint NOT NULL, -- shared by the rows of one call
    requested_at text, -- a boundary; with former_types, the relay sets it
    due_at       pg_lsn NOT NULL DEFAULT '0/0', -- the relay reads this far first, or it would overtake its backlog
    former_types text, -- patterns to leave out, where the stream has gained event types
    file         oid,
    cursor       bytea
);

CREATE SEQUENCE outbox._replay_requests;
CREATE SEQUENCE outbox._dead_letter_numbers;

CREATE TABLE outbox._dead_letters (
    number          bigint PRIMARY KEY DEFAULT nextval('outbox._dead_letter_numbers'),
    stream          text COLLATE "C" NOT NULL,
    id              text COLLATE "C" NOT NULL,
    event_type      text NOT NULL,
    key             text,
    op              text NOT NULL,
    occurred_at     timestamptz NOT NULL,
    headers         text,
    payload         text, -- as stored, so perhaps not JSON
    payload_bytes   bytea,
    change          bytea, -- see engine/formats/row_change.hpp
    is_edited       boolean NOT NULL DEFAULT false, -- redrive() has replaced the payload
    outbox          regclass NOT NULL,
    source_schema   text NOT NULL,
    source_table    text NOT NULL,
    transaction_id  bigint NOT NULL,
    sequence        text COLLATE "C" NOT NULL,
    error           text NOT NULL,
    detail          text,
    failed_at       timestamptz NOT NULL DEFAULT now(),
    attempts        integer NOT NULL DEFAULT 1,
    to_forward      boolean NOT NULL, -- the stream's dead_letter_topic has yet to get it
    redrive_request bigint -- tells one redrive() from the next
);
-- An id can be too long for an index.
CREATE UNIQUE INDEX _dead_letters_event ON outbox._dead_letters (stream, hashtextextended(id, 0), sequence);
CREATE INDEX _dead_letters_due ON outbox._dead_letters (stream, number)
    WHERE to_forward OR redrive_request IS NOT NULL;

SELECT pg_extension_config_dump('outbox._sinks', '');
SELECT pg_extension_config_dump('outbox._sink_grants', 'WHERE role::oid IN (SELECT oid FROM pg_catalog.pg_roles)');
SELECT pg_extension_config_dump('outbox._streams', '');
SELECT pg_extension_config_dump('outbox._stream_count', '');
SELECT pg_extension_config_dump('outbox._stream_tables', 'WHERE outbox::oid IN (SELECT oid FROM pg_catalog.pg_class)');
SELECT pg_extension_config_dump('outbox._dead_letters', '');
SELECT pg_extension_config_dump('outbox._dead_letter_numbers', '');

CREATE FUNCTION outbox._lock_as_object(relation regclass) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_lock_as_object';

CREATE VIEW outbox._new_copy AS
    SELECT format('this cluster was restored or copied from a backup at %s, and its original may still be sending',
                  to_char(outbox._copied_at() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS "UTC"')) AS reason
    FROM outbox._configuration WHERE outbox._copied_at() > coalesce(copied_at, '-infinity');

-- Stops the streams and jobs that a copy of the cluster came with. The scheduler calls it before it starts any, and so
-- does each change of configuration, which would otherwise be undone. Stored here, the verdict also reaches standbys
-- and survives pg_upgrade.
CREATE FUNCTION outbox._stop_if_copied() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    reason text := (TABLE outbox._new_copy);
BEGIN
    IF reason IS NULL THEN
        RETURN;
    END IF;
    UPDATE outbox._configuration SET copied_at = outbox._copied_at() WHERE copied_at IS DISTINCT FROM outbox._copied_at();
    IF FOUND THEN
        UPDATE outbox._stream_states
        SET timeline = NULL, gives_up_slot = false,
            stop_reason = coalesce(stop_reason || '. Also, ' || reason, outbox._with_resumption(reason, stream));
        UPDATE outbox._jobs SET database = 0;
        PERFORM outbox._announce_change();
    END IF;
END $$;

CREATE FUNCTION outbox._with_resumption(reason text, stream text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN reason || '. To go on with the rows that are in its outboxes, run SELECT outbox.resume_stream('
    || quote_literal(stream) || ')';

CREATE FUNCTION outbox._lock_configuration() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox._configuration SET changed_by = pg_current_xact_id()
    WHERE changed_by IS DISTINCT FROM pg_current_xact_id();
    -- A commit frees the row before it invalidates caches, and this lock after. Privileges are read from caches.
    PERFORM outbox._lock_as_object('outbox._configuration');
    IF outbox._copied_at() IS NOT NULL THEN
        PERFORM outbox._stop_if_copied();
    END IF;
END $$;

CREATE FUNCTION outbox._count_streams() RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    DELETE FROM outbox._stream_count WHERE streams <> (SELECT count(*) FROM outbox._streams);
    INSERT INTO outbox._stream_count
    SELECT count(*) FROM outbox._streams HAVING NOT EXISTS (TABLE outbox._stream_count);
END;

-- Relays see the change in the WAL, in commit order, and the commit wakes the scheduler.
CREATE FUNCTION outbox._announce_change() RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_announce_change';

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

CREATE FUNCTION outbox._check_name(what text, name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._check_given('name', name);
    IF name COLLATE "C" !~ '^[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}$' THEN
        PERFORM outbox._fail('42602', format('invalid %s name "%s"', what, left(name, 100)),
            'Use up to 63 ASCII letters, digits, "_", "." and "-", and start with neither of the last two.');
    END IF;
END $$;

CREATE FUNCTION outbox._fail_missing(what text, name text, existing text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._check_given(what, name);
    PERFORM outbox._fail('42704', format('%s "%s" does not exist', what, name),
        CASE WHEN cardinality(existing) > 0 THEN format('Did you mean "%s"?', outbox._nearest_name(name, existing))
             ELSE format('Create it with outbox.create_%s().', what) END);
END $$;

CREATE FUNCTION outbox._check_object(argument text, value jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF jsonb_typeof(value) IS DISTINCT FROM 'object' THEN
        PERFORM outbox._fail('22023',
            format('%s must be a JSON object, not %s', argument, coalesce(jsonb_typeof(value), 'NULL')),
                             'Write it as {"name": value, ...}.');
    END IF;
END $$;

-- The members of `changes` replace those of `base`, and a null removes one.
CREATE FUNCTION outbox._merge(base jsonb, changes jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN (SELECT coalesce(jsonb_object_agg(key, value), '{}')
        FROM jsonb_each(coalesce(base, '{}') || coalesce(changes, '{}')) WHERE value <> 'null');
