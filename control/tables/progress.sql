-- How far streams have come in each table, and what they have yet to read. None of this is dumped.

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

CREATE TABLE outbox._long_boundaries (
    reference text COLLATE "C" PRIMARY KEY,
    boundary  text NOT NULL
);

-- pg/catalog/deleted_rows.cpp reads and writes it.
CREATE TABLE outbox._deleted_rows (
    leaf        oid,
    slot_name   text COLLATE "C",
    written_by  xid8,
    relfilenode oid,
    location    tid,
    deleted_by  xid8 NOT NULL,
    copied_at   pg_lsn NOT NULL, -- tells rows apart once a rewrite has given their locations to others
    layout      int[] NOT NULL,  -- the length and alignment of each column
    tuple       bytea NOT NULL,  -- with its header, and nothing out of line
    PRIMARY KEY (leaf, slot_name, written_by, relfilenode, location)
);
-- Without a policy, this keeps pg_read_all_data from rows that their table's row security hides.
ALTER TABLE outbox._deleted_rows ENABLE ROW LEVEL SECURITY;

-- Until the stream has its own slot.
CREATE TABLE outbox._takeovers (
    stream    text COLLATE "C" PRIMARY KEY REFERENCES outbox._stream_states ON DELETE CASCADE,
    source    text COLLATE "C" NOT NULL,
    confirmed pg_lsn -- the source's position at the call; after a restart, the server may show an older one
);

-- From where on the changes of a user's table decode as today's events. Registration locks out writers,
-- so each other transaction has either committed before `lsn`, or writes after the registration commits.
CREATE TABLE outbox._registration_points (
    relation   oid PRIMARY KEY,
    lsn        pg_lsn NOT NULL,
    written_by xid8 -- the registering transaction, if it had itself written to the table before
);

-- The tables whose last batch failed. The reason may quote a row, so only the log has it.
CREATE TABLE outbox._retention_failures (leaf oid PRIMARY KEY);
