-- Takes all the locks of the update at its start, or none.
--
-- Suppose that the update holds outbox A and waits for B, while a writer holds B and waits for A. After
-- deadlock_timeout a waiting session looks for a deadlock, and is itself the victim if it finds one. So the update lets
-- go of everything after half that time, and tries again. Writers wait for a moment, and none of them fails.

-- Locks one relation. LOCK TABLE on a view would also lock the system catalogs that the view reads.
CREATE FUNCTION pg_temp.lock_relation(relation regclass, mode text, alone boolean) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_lock_table';

-- The registry comes first: see pg::make_way_for_update(). The rest of the extension's tables follow the outboxes,
-- since a writer that holds one may have to read the configuration.
CREATE TEMP VIEW needed_locks (place, relation, mode) AS
    SELECT 0, 'outbox._outboxes'::regclass::oid, 'AccessExclusiveLock'
    UNION
    SELECT 1, relation, 'ShareRowExclusiveLock' FROM outbox._outboxes WHERE cdc IS NOT TRUE
    UNION
    SELECT 1, relation, 'ShareUpdateExclusiveLock' FROM outbox._captures
    UNION
    SELECT 1, child, 'ShareUpdateExclusiveLock' FROM outbox._aggregate_children
    UNION
    SELECT 2, ev_class, 'AccessExclusiveLock' -- users' views, which may have to be bound anew
    FROM extension_objects
    JOIN pg_depend ON (refclassid, refobjid) = (catalog, object)
    JOIN pg_rewrite r ON (classid, objid) = (r.tableoid, r.oid)
    JOIN pg_class c ON c.oid = ev_class AND relkind = 'v' AND relnamespace <> 'outbox'::regnamespace
    UNION
    SELECT CASE kind WHEN 'VIEW' THEN 3 ELSE 4 END, object, 'AccessExclusiveLock'
    FROM members WHERE kind IN ('VIEW', 'TABLE');

CREATE FUNCTION pg_temp.take_locks() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    lock_timeout CONSTANT text := current_setting('lock_timeout');
    deadlock_timeout CONSTANT text := current_setting('deadlock_timeout');
    turn CONSTANT interval := deadlock_timeout::interval / 2;
    started_at CONSTANT timestamptz := clock_timestamp();
    turn_ends_at timestamptz;
    needed record;
    contended oid[] := '{}'; -- taken first, the latest in front, which finds the order that writers use
    reported oid[] := '{}';
BEGIN
    -- The server cancels an autovacuum that is in our way only when we look for a deadlock. So that must come before we
    -- give up.
    PERFORM set_config('deadlock_timeout', ceil(extract(epoch FROM turn) * 100)::text, true);
    LOOP
        BEGIN
            turn_ends_at := NULL;
            -- The second round finds outboxes that were made during the first.
            FOR round IN 1..2 LOOP
                FOR needed IN
                    SELECT * FROM needed_locks ORDER BY array_position(contended, relation), place, relation
                LOOP
                    turn_ends_at := coalesce(turn_ends_at, clock_timestamp() + turn);
                    PERFORM set_config('lock_timeout',
                        greatest(ceil(extract(epoch FROM turn_ends_at - clock_timestamp()) * 1000), 1)::text, true);
                    PERFORM pg_temp.lock_relation(needed.relation, needed.mode, false);
                END LOOP;
            END LOOP;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            contended := needed.relation || array_remove(contended, needed.relation);
            IF lock_timeout <> '0' AND clock_timestamp() - started_at > lock_timeout::interval THEN
                RAISE lock_not_available USING
                    MESSAGE = format('could not lock %s within lock_timeout', needed.relation::regclass),
                    HINT = 'Let the transactions that use it end, prepared ones too, and try again.';
            ELSIF SQLSTATE = '55P03' AND needed.relation <> ALL (reported) THEN
                RAISE WARNING 'the update of pg_outbox waits for the transactions that use %', needed.relation::regclass
                    USING HINT = 'pg_locks shows them. Writers go on meanwhile.';
                reported := reported || needed.relation;
            END IF;
            PERFORM pg_sleep(4 * extract(epoch FROM clock_timestamp() - turn_ends_at + turn));
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', lock_timeout, true), set_config('deadlock_timeout', deadlock_timeout, true);
END $$;
