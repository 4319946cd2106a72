-- Publishers and backfills, and the jobs that run them.

CREATE TABLE outbox._publishers (
    name            text COLLATE "C" PRIMARY KEY,
    owner           regrole NOT NULL,
    event_type      text COLLATE "C" NOT NULL,
    query           text NOT NULL, -- as it was given
    start_at        timestamptz NOT NULL,
    step            interval NOT NULL,
    schedule        text,
    end_at          timestamptz,
    delay           interval NOT NULL,
    time_zone       text NOT NULL,
    whole_windows   boolean NOT NULL,
    catch_up        boolean NOT NULL,
    not_before      timestamptz,
    outbox          regclass NOT NULL,
    stored_query    name NOT NULL,
    paused          boolean NOT NULL,
    published_until timestamptz NOT NULL,
    runs            bigint NOT NULL,
    events          bigint NOT NULL
);
CREATE INDEX _publishers_outbox ON outbox._publishers (outbox);

CREATE TYPE outbox._failure AS (code text, message text);

CREATE TABLE outbox._publisher_runs (
    publisher    text COLLATE "C" REFERENCES outbox._publishers ON DELETE CASCADE,
    number       bigint,
    window_start timestamptz NOT NULL,
    window_end   timestamptz,
    started_at   timestamptz NOT NULL,
    duration     interval,
    rows         bigint,
    failure      outbox._failure,
    PRIMARY KEY (publisher, number)
);

CREATE TABLE outbox._backfills (
    relation         regclass,
    event_type       text COLLATE "C",
    condition        text, -- as it was given
    rows_per_second  integer,
    chunk_size       integer NOT NULL,
    stored_condition name, -- a query for the keys that meet it, until the backfill ends
    state            text NOT NULL CHECK (state IN ('running', 'paused', 'cancelled', 'done')),
    -- The primary key that the cursor belongs to. A rename keeps the first of these, and a restore the second.
    key_constraint   oid NOT NULL,
    key_signature    text NOT NULL,
    done_key         text[], -- the cursor
    last_key         text[], -- rows beyond it came later, and were captured
    rows_done        bigint NOT NULL DEFAULT 0,
    events           bigint NOT NULL DEFAULT 0,
    started_at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    finished_at      timestamptz,
    PRIMARY KEY (relation, event_type)
);

SELECT pg_extension_config_dump('outbox._publishers', '');
SELECT pg_extension_config_dump('outbox._backfills', '');

-- Every transaction that began before `settled` has ended. See outbox._advance_watermark().
CREATE TYPE outbox._watermark AS (
    settled   timestamptz,
    candidate timestamptz, -- takes its place when these have ended:
    sessions  text[],      -- virtual transaction ids
    prepared  xid[],
    holder    text         -- what keeps it back, in words
);

-- A row for each publisher or backfill that should run. It is not dumped, and counts only in the database that
-- made it, so a restored or copied one does not run.
CREATE TABLE outbox._jobs (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    database   oid NOT NULL,
    due_at     timestamptz NOT NULL,
    worker_pid integer, -- the claim
    claimed_at timestamptz,
    failures   integer NOT NULL DEFAULT 0, -- in a row
    failure    outbox._failure,
    is_blocked boolean NOT NULL DEFAULT false, -- the last step gave way to a lock
    -- A publisher's:
    publisher  text COLLATE "C" UNIQUE REFERENCES outbox._publishers ON DELETE CASCADE,
    watermark  outbox._watermark,
    window_end timestamptz, -- chosen when the job is claimed, and kept until the window is published
    -- A backfill's:
    relation   regclass,
    event_type text COLLATE "C",
    chunk_rows integer,
    UNIQUE (relation, event_type),
    FOREIGN KEY (relation, event_type) REFERENCES outbox._backfills ON DELETE CASCADE
);
