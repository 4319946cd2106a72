-- Captures: triggers that copy a table's changes into its outbox.

-- Not internal, because whoever adds a partition must be able to execute the triggers it inherits.
CREATE FUNCTION outbox.capture_change() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_capture_change';
COMMENT ON FUNCTION outbox.capture_change IS 'The function of the triggers that outbox.capture() creates';

-- Keeps a predicate in a trigger that never fires; see extension/predicate.hpp.
CREATE FUNCTION outbox._store_predicate(relation regclass, trigger_name text, predicate text, bare_columns boolean)
RETURNS void LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_store_predicate';

-- Fails if the table's owner may not call one of the predicate's functions.
CREATE FUNCTION outbox._check_predicate(relation regclass, trigger_name text) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_check_predicate';

-- Triggers fire in the order of their names. A change must be captured before another trigger adds to it.
CREATE FUNCTION outbox._trigger_prefix() RETURNS text
LANGUAGE sql IMMUTABLE RETURN '!outbox:';

CREATE FUNCTION outbox._predicate_kinds() RETURNS text[]
LANGUAGE sql IMMUTABLE RETURN '{condition,update_when,deleted_when}'::text[];

-- The triggers without which a capture would not do what it says.
CREATE FUNCTION outbox._vital_triggers(capture outbox._captures) RETURNS text[]
LANGUAGE sql STABLE
RETURN (capture).trigger_name::text
    || ARRAY(SELECT (capture).trigger_name || ':' || kind FROM unnest((capture).predicates) kind);

CREATE FUNCTION outbox._capture_name(capture outbox._captures) RETURNS text
LANGUAGE sql STABLE
RETURN format('capture "%s" of table %s', (capture).event_type, (capture).relation);

CREATE FUNCTION outbox._drop_trigger(relation regclass, name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relation AND tgname = name) THEN
        PERFORM outbox._run_as(outbox._owner(relation), format('DROP TRIGGER %I ON %s', name, relation));
    END IF;
END $$;

CREATE FUNCTION outbox._refuse_if_captured_into(outbox regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._fail('2BP01', format('cannot drop the outbox of %s', outbox._capture_name(c)),
                         format('First call outbox.drop_capture(%L, %L).', relation, event_type))
    FROM outbox._captures c WHERE c.outbox = $1;
END $$;

CREATE FUNCTION outbox._primary_key(relation regclass) RETURNS text[]
LANGUAGE sql STABLE
RETURN ARRAY(SELECT attname::text
             FROM pg_constraint, unnest(conkey) WITH ORDINALITY key (number, place), pg_attribute
             WHERE conrelid = relation AND contype = 'p' AND attrelid = relation AND attnum = number ORDER BY place);

CREATE FUNCTION outbox._text_array(list jsonb) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN list <> 'null' THEN ARRAY(SELECT jsonb_array_elements_text(list)) END;

CREATE FUNCTION outbox._payload_columns(relation regclass, given text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
    IF given = '{*}' THEN
        RETURN NULL;
    END IF;
    PERFORM outbox._check_columns(relation, 'columns', given);
    RETURN coalesce(given,
                    ARRAY(SELECT attname::text FROM outbox._columns(relation) WHERE attgenerated <> 'v' ORDER BY attnum));
END $$;

CREATE FUNCTION outbox._key_columns(relation regclass, given text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._check_columns(relation, 'key_columns', given);
    IF given IS NULL AND outbox._primary_key(relation) = '{}' THEN
        RAISE NOTICE 'table % has no primary key, so its events have no key', relation
            USING HINT = 'Only events with the same key are kept in order. Give key_columns.';
    END IF;
    RETURN coalesce(given, outbox._primary_key(relation));
END $$;

CREATE FUNCTION outbox._set_predicate(capture outbox._captures, kind text, predicate text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    holder text := capture.trigger_name || ':' || kind;
BEGIN
    IF predicate IS NULL THEN
        PERFORM outbox._drop_trigger(capture.relation, holder);
        RETURN;
    END IF;
    BEGIN
        PERFORM outbox._store_predicate(capture.relation, holder, predicate, kind <> 'update_when');
    EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception OR feature_not_supported THEN
        PERFORM outbox._fail(SQLSTATE, format('invalid %s "%s": %s', kind, predicate, SQLERRM),
            format('Write a boolean expression on %s, without subqueries. It runs as the table''s owner.',
                   CASE kind WHEN 'update_when' THEN 'OLD.column and NEW.column' ELSE 'the table''s columns' END));
    END;
END $$;

CREATE FUNCTION outbox._has_row_equality(relation regclass) RETURNS boolean
LANGUAGE c STRICT STABLE AS 'MODULE_PATHNAME', 'outbox_has_row_equality';

-- "OLD <> NEW" is accepted for any table, but fails on every row if a column's type has no equality.
CREATE FUNCTION outbox._check_row_comparison(capture outbox._captures) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (
        SELECT FROM pg_trigger
        WHERE tgrelid = capture.relation AND tgname = ANY (outbox._vital_triggers(capture)) AND tgqual ~ ':varattno 0 '
          AND tgqual ~ format(':opno (%s|%s) ', '=(record,record)'::regoperator::oid,
                                                 '<>(record,record)'::regoperator::oid))
    THEN
        PERFORM outbox._fail('42883',
            format('%s compares whole rows, but the type of a column has no equality', outbox._capture_name(capture)),
            'Use update_when => ''OLD *<> NEW'', which compares any rows.')
        WHERE NOT outbox._has_row_equality(capture.relation);
    END IF;
END $$;

CREATE FUNCTION outbox._create_capture_triggers(capture outbox._captures) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    -- A soft delete, and its undoing, are updates.
    events text[] := outbox._checked_operations(
        capture.operations || CASE WHEN 'deleted_when' = ANY (capture.predicates) THEN '{update}'::text[] END);
BEGIN
    EXECUTE format('CREATE OR REPLACE TRIGGER %I AFTER %s ON %s FOR EACH ROW '
                   'EXECUTE FUNCTION outbox.capture_change(%L)',
                   capture.trigger_name, array_to_string(events, ' OR '), capture.relation, capture.event_type);
    EXECUTE format('CREATE OR REPLACE TRIGGER %I AFTER TRUNCATE ON %s EXECUTE FUNCTION outbox.capture_change(%L)',
                   capture.trigger_name || ':truncate', capture.relation, capture.event_type);
END $$;

-- Stores a new or changed capture. What `changes` does not name stays as it is, whatever was renamed since.
CREATE FUNCTION outbox._configure_capture(capture outbox._captures, changes jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._lock_out_writers(capture.relation);
    capture.arguments := capture.arguments || changes;
    capture.operations := outbox._checked_operations(outbox._text_array(capture.arguments -> 'operations'));
    capture.arguments := capture.arguments || jsonb_build_object('operations', capture.operations);
    capture.predicates := ARRAY(SELECT kind FROM unnest(outbox._predicate_kinds()) kind
                                WHERE capture.arguments ->> kind IS NOT NULL);
    IF changes ? 'columns' THEN
        capture.columns := outbox._payload_columns(capture.relation, outbox._text_array(changes -> 'columns'));
        capture.payload_names := capture.columns;
    END IF;
    IF changes ? 'key_columns' THEN
        capture.key_columns := outbox._key_columns(capture.relation, outbox._text_array(changes -> 'key_columns'));
    END IF;

    DELETE FROM outbox._captures WHERE relation = capture.relation AND event_type = capture.event_type;
    INSERT INTO outbox._captures SELECT capture.*;
    PERFORM outbox._check_generated_outbox(capture.outbox);
    PERFORM outbox._set_predicate(capture, kind, changes ->> kind)
    FROM unnest(outbox._predicate_kinds()) kind WHERE changes ? kind;
    PERFORM outbox._check_row_comparison(capture);
    -- Replacing a trigger also undoes ENABLE ALWAYS and DISABLE, so it is not done without need.
    IF changes ?| '{operations,deleted_when}' THEN
        PERFORM outbox._create_capture_triggers(capture);
    END IF;
END $$;

CREATE FUNCTION outbox._new_capture(relation regclass, event_type text) RETURNS outbox._captures
LANGUAGE plpgsql AS $$
DECLARE
    capture outbox._captures;
BEGIN
    PERFORM outbox._check_user_table(relation, 'be captured');
    PERFORM outbox._lock_out_writers(relation);
    PERFORM outbox._fail('42809', format('%s cannot be captured, because it is a generated outbox', $1),
                         'Its rows are events already.')
    FROM outbox._outboxes o WHERE o.relation = $1 AND generated;
    PERFORM outbox._fail('42710', format('%s already exists', outbox._capture_name(c)),
                         'A partitioned table and its partitions cannot capture the same event type.')
    FROM outbox._captures c WHERE c.event_type = $2 AND c.relation IN (SELECT outbox._relatives($1));

    capture.relation := relation;
    capture.event_type := event_type;
    capture.arguments := '{}';
    -- Short enough for the longest suffix.
    capture.trigger_name := outbox._trigger_prefix() || CASE WHEN length(event_type) <= 42 THEN event_type
        ELSE left(event_type, 33) || '~' || outbox._short_hash(event_type) END;
    capture.outbox := (outbox._existing_outbox(event_type, relation)).relation;
    IF capture.outbox IS NULL THEN
        capture.outbox := outbox._create_outbox(event_type, relation, '1 day', false);
    END IF;
    RETURN capture;
END $$;

-- The capture on a table that the caller owns, or nulls. Locks the configuration.
CREATE FUNCTION outbox._chosen_capture(relation regclass, event_type text, required boolean) RETURNS outbox._captures
LANGUAGE plpgsql AS $$
DECLARE
    capture outbox._captures;
BEGIN
    PERFORM outbox._start_managing(relation);
    PERFORM outbox._check_event_type(event_type);
    SELECT * INTO capture FROM outbox._captures c WHERE c.relation = $1 AND c.event_type = $2;
    IF required AND NOT FOUND THEN
        PERFORM outbox._fail('42704', format('capture "%s" of table %s does not exist', event_type, relation),
                             'The view outbox.captures lists them.');
    END IF;
    RETURN capture;
END $$;

CREATE FUNCTION outbox._capture_settings(operations text[], columns text[], key_columns text[], condition text,
                                         update_when text, deleted_when text)
RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object('operations', operations, 'columns', columns, 'key_columns', key_columns,
                          'condition', condition, 'update_when', update_when, 'deleted_when', deleted_when);

CREATE FUNCTION outbox._capture(relation regclass, event_type text, operations text[], columns text[],
                                key_columns text[], condition text, update_when text, deleted_when text,
                                replace boolean)
RETURNS regclass LANGUAGE plpgsql AS $$
DECLARE
    capture outbox._captures := outbox._chosen_capture(relation, event_type, false);
    wanted jsonb := outbox._capture_settings(outbox._checked_operations(operations), columns, key_columns,
                                             condition, update_when, deleted_when);
BEGIN
    IF capture.relation IS NULL THEN
        capture := outbox._new_capture(relation, event_type);
        PERFORM outbox._configure_capture(capture, wanted);
    ELSIF replace AND capture.arguments <> wanted THEN
        PERFORM outbox._configure_capture(capture,
            (SELECT jsonb_object_agg(name, wanted -> name)
             FROM unnest(outbox._differences(capture.arguments, wanted)) name));
    ELSE
        PERFORM outbox._check_same(outbox._capture_name(capture), capture.arguments, wanted);
    END IF;
    RETURN capture.outbox;
END $$;

CREATE FUNCTION outbox.capture(
    relation regclass, event_type text, operations text[] DEFAULT '{insert,update,delete}', columns text[] DEFAULT NULL,
    key_columns text[] DEFAULT NULL, condition text DEFAULT NULL, update_when text DEFAULT NULL,
    deleted_when text DEFAULT NULL, replace boolean DEFAULT false)
RETURNS regclass LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.capture IS 'Turns the changes of a table into events, and returns their outbox';

CREATE FUNCTION outbox._alter_capture(relation regclass, event_type text, operations text[], columns text[],
                                      key_columns text[], condition text, update_when text, deleted_when text,
                                      reset text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    capture outbox._captures := outbox._chosen_capture(relation, event_type, true);
BEGIN
    PERFORM outbox._configure_capture(capture, outbox._alterations(
        outbox._capture_settings(operations, columns, key_columns, condition, update_when, deleted_when),
        reset, '{"operations": ["insert", "update", "delete"]}'));
END $$;

CREATE FUNCTION outbox.alter_capture(
    relation regclass, event_type text, operations text[] DEFAULT NULL, columns text[] DEFAULT NULL,
    key_columns text[] DEFAULT NULL, condition text DEFAULT NULL, update_when text DEFAULT NULL,
    deleted_when text DEFAULT NULL, reset text[] DEFAULT NULL)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.alter_capture IS 'Changes which changes and columns a capture copies';

CREATE FUNCTION outbox._remove_capture(capture outbox._captures) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM outbox._captures WHERE relation = capture.relation AND event_type = capture.event_type;
    PERFORM outbox._drop_trigger(capture.relation, name)
    FROM unnest(outbox._vital_triggers(capture) || (capture.trigger_name || ':truncate')) name;
END $$;

CREATE FUNCTION outbox._drop_capture(relation regclass, event_type text, if_exists boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    capture outbox._captures;
BEGIN
    -- to_regclass() gives NULL for a table that is gone.
    IF relation IS NULL AND if_exists THEN
        RETURN;
    END IF;
    capture := outbox._chosen_capture(relation, event_type, if_exists IS NOT TRUE);
    IF capture.relation IS NULL THEN
        RAISE NOTICE 'capture "%" of table % does not exist, skipping', event_type, relation;
    ELSE
        PERFORM outbox._lock_own_table(relation, 'AccessExclusiveLock');
        PERFORM outbox._remove_capture(capture);
    END IF;
END $$;

CREATE FUNCTION outbox.drop_capture(relation regclass, event_type text, if_exists boolean DEFAULT false)
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.drop_capture IS 'Stops capturing; the outbox and its undelivered events stay';
