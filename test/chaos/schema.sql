-- Every event takes its key's next number under a row lock, so numbers are in commit order, and enters the
-- ledger in the same subtransaction. Keys g0, g1, ... go through all generated outboxes alike. Keys r0,
-- r1, ... go through the registered table, which a catch-up does not merge with the others.

CREATE TABLE counters (key text PRIMARY KEY, number int NOT NULL);
CREATE TABLE ledger (token text, key text, number int, id uuid, written_at timestamptz DEFAULT clock_timestamp());

SELECT outbox.create_event_type('emitted', retention => '1 second');

CREATE TABLE accounts (key text PRIMARY KEY, number int, token text);
SELECT outbox.capture('accounts', 'account.changed', operations => '{insert,update}');
SELECT outbox.alter_event_type('account.changed', 'accounts', retention => '1 second');

CREATE TABLE journal (
    position   bigserial,
    slice      int NOT NULL,
    id         uuid NOT NULL,
    key        text,
    written_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    payload    jsonb
) PARTITION BY LIST (slice);
SELECT outbox.register_table('journal', key_column => 'key', time_column => 'written_at',
                             order_column => 'position', append_only => true, retention => '1 second');

-- Slice n is a partition of the journal and an event type.
CREATE TABLE slices (slice int PRIMARY KEY);

CREATE PROCEDURE add_slice() LANGUAGE plpgsql AS $$
DECLARE
    slice int := (SELECT count(*) FROM slices);
BEGIN
    EXECUTE format('CREATE TABLE journal_%s PARTITION OF journal FOR VALUES IN (%1$s)', slice);
    PERFORM outbox.create_event_type('slice.' || slice, retention => '1 second');
    INSERT INTO slices VALUES (slice);
END $$;
CALL add_slice();

CREATE FUNCTION recent_slice(number int) RETURNS int LANGUAGE sql
RETURN (SELECT greatest(max(slice) - number % 3, 0) FROM slices);

CREATE FUNCTION next_number(text) RETURNS int LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO counters AS c VALUES ($1, 1) ON CONFLICT (key) DO UPDATE SET number = c.number + 1 RETURNING number;
END;

-- One in fifty is large enough to be stored out of line.
CREATE FUNCTION payload(token text, number int) RETURNS jsonb LANGUAGE sql
RETURN jsonb_build_object('token', token, 'number', number, 'padding',
    (SELECT string_agg(md5(token || i), '') FROM generate_series(1, 150) i WHERE number % 50 = 0));

CREATE PROCEDURE write_events(way text, keys text[], tokens text[]) LANGUAGE plpgsql AS $$
DECLARE
    n int;
    event_id uuid;
BEGIN
    FOR i IN 1 .. cardinality(keys) LOOP
        n := next_number(keys[i]);
        CASE way
        WHEN 'emit' THEN
            event_id := outbox.emit('emitted', payload(tokens[i], n), keys[i]);
        WHEN 'emit to a new outbox' THEN
            event_id := outbox.emit('slice.' || recent_slice(n), payload(tokens[i], n), keys[i]);
        WHEN 'capture' THEN
            INSERT INTO accounts (key, number, token) VALUES (keys[i], n, tokens[i])
            ON CONFLICT (key) DO UPDATE SET number = n, token = tokens[i];
        WHEN 'insert' THEN
            INSERT INTO journal (slice, id, key, payload)
            VALUES (recent_slice(n), gen_random_uuid(), keys[i], payload(tokens[i], n)) RETURNING id INTO event_id;
        END CASE;
        INSERT INTO ledger VALUES (tokens[i], keys[i], n, event_id);
    END LOOP;
END $$;

-- Enters events in the ledger, and leaves it to the caller to COPY them.
CREATE FUNCTION rows_to_copy(keys text[], tokens text[]) RETURNS TABLE (id uuid, key text, payload text, slice int)
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO ledger SELECT t, k, next_number(k), gen_random_uuid() FROM unnest(keys, tokens) given (k, t)
    RETURNING id, key, payload(token, number)::text, recent_slice(number);
END;

-- The slot is free only between one relay and the next.
CREATE PROCEDURE drop_slot() LANGUAGE plpgsql AS $$
DECLARE
    slot record;
BEGIN
    LOOP
        SELECT * INTO slot FROM pg_replication_slots WHERE plugin = 'pg_outbox';
        EXIT WHEN NOT FOUND;
        BEGIN
            PERFORM pg_drop_replication_slot(slot.slot_name);
            EXIT;
        EXCEPTION WHEN object_in_use OR undefined_object THEN
            PERFORM pg_terminate_backend(slot.active_pid), pg_sleep(0.001);
        END;
    END LOOP;
END $$;
