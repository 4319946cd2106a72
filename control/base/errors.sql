-- Checks and errors that all management functions share.

-- These three stand in for RAISE, whose CONTEXT would list every internal function on the way. They show only the
-- user's own (pg/user_context.hpp).
CREATE FUNCTION outbox._fail(sqlstate text, message text, hint text) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_fail';

CREATE FUNCTION outbox._warn(message text, hint text DEFAULT NULL, detail text DEFAULT NULL,
                             sqlstate text DEFAULT '01000')
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_warn';

CREATE FUNCTION outbox._notice(message text, hint text DEFAULT NULL, detail text DEFAULT NULL) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_notice';

-- Refuses a name that is not valid, and suggests the nearest. NULL for `given` passes.
CREATE FUNCTION outbox._check_names(what text, given text[], valid text[]) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_check_names';

CREATE FUNCTION outbox._nearest_name(name text, candidates text[]) RETURNS text
LANGUAGE c STRICT IMMUTABLE AS 'MODULE_PATHNAME', 'outbox_nearest_name';

CREATE FUNCTION outbox._check_given(argument text, value anycompatible) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF value IS NULL THEN
        PERFORM outbox._fail('22004', format('%s must not be null', argument),
                             format('Give a value for %s.', argument));
    END IF;
END $$;

-- An event type is also a valid Kafka topic, with room for a prefix.
CREATE FUNCTION outbox._check_event_type(event_type text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._check_given('event_type', event_type);
    IF replace(event_type COLLATE "C", '{op}', 'snapshot') !~ '^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$' THEN
        PERFORM outbox._fail('22023', format('invalid event type "%s"', left(event_type, 250)),
            'Use up to 200 ASCII letters, digits, "_", "." and "-", and start with neither of the last two.');
    END IF;
END $$;

-- The names under which two objects of settings differ. A missing setting equals a null one.
CREATE FUNCTION outbox._differences(stored jsonb, wanted jsonb) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY(SELECT name FROM jsonb_object_keys(stored || wanted) name
             WHERE coalesce(stored -> name, 'null') <> coalesce(wanted -> name, 'null')
             ORDER BY name COLLATE "C");

-- For a repeated creating call. The error quotes both values, so they must hold no secret.
CREATE FUNCTION outbox._check_same(what text, stored jsonb, wanted jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    differences text := (
        SELECT string_agg(format('%s %s, not %s', name, coalesce(stored -> name, 'null'),
                                 coalesce(wanted -> name, 'null')), '; ')
        FROM unnest(outbox._differences(stored, wanted)) name);
BEGIN
    IF differences IS NOT NULL THEN
        PERFORM outbox._fail('42710', format('%s already exists with %s', what, differences),
                             'Add replace => true to change it.');
    END IF;
END $$;

-- What an alter_* call changes: the arguments that are not null, and the defaults of those in `reset`.
CREATE FUNCTION outbox._alterations(given jsonb, reset text[], defaults jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    changes jsonb := (SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(given) WHERE value <> 'null');
    name text;
BEGIN
    PERFORM outbox._check_names('setting', reset, ARRAY(SELECT jsonb_object_keys(given)));
    FOREACH name IN ARRAY coalesce(reset, '{}') LOOP
        IF given -> name <> 'null' THEN
            PERFORM outbox._fail('22023', format('%s is both set and reset', name), 'Leave out one of the two.');
        END IF;
        changes := changes || jsonb_build_object(name, defaults -> name);
    END LOOP;
    RETURN changes;
END $$;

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
