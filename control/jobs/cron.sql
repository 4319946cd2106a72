-- Five-field cron expressions, read as crontab(5) describes them. Times are in the session's time zone.

CREATE TYPE outbox._cron AS (
    minutes    integer[],
    hours      integer[],
    days       integer[],
    months     integer[],
    weekdays   integer[], -- Sunday is 0
    either_day boolean,   -- both day fields are restricted, so a day needs to match only one
    any_hour   boolean    -- it goes by the clock, so it also ticks in an hour that is repeated
);

CREATE FUNCTION outbox._refuse_cron(schedule text, problem text) RETURNS void
LANGUAGE sql
RETURN outbox._fail('22023', format('invalid schedule "%s": %s', left(schedule, 200), problem),
                    'Give minute, hour, day of month, month and day of week, as in ''*/15 8-18 * * mon-fri''.');

-- `names` stand for the values from `low` on.
CREATE FUNCTION outbox._cron_value(schedule text, what text, word text, low integer, high integer, names text[])
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    value integer := CASE WHEN word ~ '^[0-9]{1,4}$' THEN word::integer ELSE low - 1 + array_position(names, word) END;
BEGIN
    IF value IS NULL OR value NOT BETWEEN low AND high THEN
        PERFORM outbox._refuse_cron(schedule, format('%s "%s" is not from %s to %s', what, word, low, high));
    END IF;
    RETURN value;
END $$;

CREATE FUNCTION outbox._cron_field(schedule text, what text, field text, low integer, high integer,
                                   names text[] DEFAULT '{}')
RETURNS integer[] LANGUAGE plpgsql AS $$
DECLARE
    item text;
    parts text[];
    first integer;
    last integer;
    chosen integer[];
BEGIN
    FOREACH item IN ARRAY string_to_array(field, ',') LOOP
        parts := regexp_match(item COLLATE "C", '^(?:[*]|([0-9a-z]+)(?:-([0-9a-z]+))?)(?:/([0-9]+))?$');
        IF parts IS NULL THEN
            PERFORM outbox._refuse_cron(schedule, format('%s "%s" is not a value, a range or *', what, item));
        END IF;
        first := outbox._cron_value(schedule, what, coalesce(parts[1], low::text), low, high, names);
        last := CASE WHEN parts[2] = 'sun' AND what = 'day of week' AND first > 0 THEN 7
                     WHEN parts[2] IS NOT NULL THEN outbox._cron_value(schedule, what, parts[2], low, high, names)
                     WHEN parts[1] IS NULL OR parts[3] IS NOT NULL THEN high
                     ELSE first END;
        IF last < first THEN
            PERFORM outbox._refuse_cron(schedule, format('%s range "%s" runs backwards', what, item));
        END IF;
        chosen := chosen || ARRAY(SELECT generate_series(first, last,
            outbox._cron_value(schedule, what || ' step', coalesce(parts[3], '1'), 1, high - low + 1, '{}')));
    END LOOP;
    RETURN ARRAY(SELECT DISTINCT unnest(chosen));
END $$;

CREATE FUNCTION outbox._parse_cron(schedule text) RETURNS outbox._cron
LANGUAGE plpgsql STRICT AS $$
DECLARE
    shorthands CONSTANT jsonb := '{"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0",
                                   "@monthly": "0 0 1 * *", "@yearly": "0 0 1 1 *"}';
    words text := lower(btrim(schedule, E' \t\r\n') COLLATE "C");
    fields text[] := array_remove(regexp_split_to_array(coalesce(shorthands ->> words, words), '[ \t]+'), '');
    cron outbox._cron;
BEGIN
    IF cardinality(fields) <> 5 THEN
        PERFORM outbox._refuse_cron(schedule, format('it needs 5 fields, and has %s', cardinality(fields)));
    END IF;
    cron.minutes := outbox._cron_field(schedule, 'minute', fields[1], 0, 59);
    cron.hours := outbox._cron_field(schedule, 'hour', fields[2], 0, 23);
    cron.days := outbox._cron_field(schedule, 'day of month', fields[3], 1, 31);
    cron.months := outbox._cron_field(schedule, 'month', fields[4], 1, 12,
                                      '{jan,feb,mar,apr,may,jun,jul,aug,sep,oct,nov,dec}');
    cron.weekdays := array_replace(
        outbox._cron_field(schedule, 'day of week', fields[5], 0, 7, '{sun,mon,tue,wed,thu,fri,sat}'), 7, 0);
    cron.either_day := NOT starts_with(fields[3], '*') AND NOT starts_with(fields[5], '*');
    cron.any_hour := starts_with(fields[2], '*') OR cardinality(cron.hours) = 24;
    -- 2000 is a leap year.
    IF NOT cron.either_day AND NOT EXISTS (
        SELECT FROM unnest(cron.months) month, unnest(cron.days) day
        WHERE extract(month FROM make_date(2000, month, 1) + (day - 1)) = month)
    THEN
        PERFORM outbox._refuse_cron(schedule, 'none of its months has such a day');
    END IF;
    RETURN cron;
END $$;

-- The server reads a local time that the clocks skip as if they had not changed yet, and one that they repeat
-- as the later of the two.
CREATE FUNCTION outbox._cron_ticks(cron outbox._cron, day date) RETURNS SETOF timestamptz
LANGUAGE plpgsql STABLE AS $$
DECLARE
    day_matches boolean := extract(day FROM day)::integer = ANY (cron.days);
    weekday_matches boolean := extract(dow FROM day)::integer = ANY (cron.weekdays);
    set_back interval;
BEGIN
    IF extract(month FROM day)::integer <> ALL (cron.months)
       OR NOT (day_matches AND weekday_matches OR cron.either_day AND (day_matches OR weekday_matches)) THEN
        RETURN;
    END IF;
    set_back := make_interval(secs => extract(timezone FROM (day - 1)::timestamptz)
                                      - extract(timezone FROM (day + 2)::timestamptz));
    RETURN QUERY
        SELECT tick
        FROM unnest(cron.hours) hour, unnest(cron.minutes) minute,
             LATERAL (VALUES (day + make_time(hour, minute, 0))) clock (reading),
             LATERAL (SELECT reading::timestamptz
                      UNION ALL
                      SELECT reading::timestamptz - set_back
                      WHERE cron.any_hour AND set_back > interval '0'
                        AND (reading::timestamptz - set_back)::timestamp = reading) ticks (tick);
END $$;

-- With direction 1 the first tick at or after `moment`, with -1 the last one at or before it.
CREATE FUNCTION outbox._cron_tick(schedule text, moment timestamptz, direction integer) RETURNS timestamptz
LANGUAGE plpgsql STRICT AS $$
DECLARE
    cron outbox._cron := outbox._parse_cron(schedule);
    day date := moment::date - direction;
    nearest timestamptz;
BEGIN
    WHILE nearest IS NULL LOOP
        SELECT CASE direction WHEN 1 THEN min(tick) FILTER (WHERE tick >= moment)
                              ELSE max(tick) FILTER (WHERE tick <= moment) END
        INTO nearest FROM outbox._cron_ticks(cron, day) tick;
        day := day + direction;
    END LOOP;
    RETURN nearest;
END $$;
