\i sql/include/start.sql
SET DateStyle = ISO;
SET TimeZone = 'UTC';

-- The next ticks, or with a negative count the last ones
CREATE FUNCTION ticks(schedule text, moment timestamptz, count int) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    found text[];
BEGIN
    FOR i IN 1 .. abs(count) LOOP
        moment := outbox._cron_tick(schedule, moment + sign(count) * interval '1ms', sign(count)::int);
        found := found || to_char(moment, 'Dy YYYY-MM-DD HH24:MIOF');
    END LOOP;
    RETURN array_to_string(found, ', ');
END $$;

SELECT schedule, ticks(schedule, '2026-01-30 23:50', 3) FROM unnest(ARRAY[
    '* * * * *', '*/20 8-9 * * mon-fri', '5,10-12/2 0 * * *', '50/5 23 * * *', E' 0\t0  31 * * ', '0 0 29 FEB *',
    '0 0 * * 7', '0 0 * * sat-sun', '@monthly']) schedule;
-- Two restricted day fields are alternatives, unless one starts with *
SELECT schedule, ticks(schedule, '2026-02-01', 3) FROM unnest(ARRAY['0 0 10 * fri', '0 0 */10 * fri']) schedule;
SELECT ticks('0 12 29 2 *', '2104-01-01', -2);

-- A skipped time runs once, after the gap. A repeated one runs once, unless the schedule is for every hour.
SET TimeZone = 'Europe/Berlin';
SELECT schedule, ticks(schedule, '2026-03-29 01:00', 3) FROM unnest(ARRAY['30 2 * * *', '30 * * * *']) schedule;
SELECT schedule, ticks(schedule, '2026-10-25 01:45', 3) FROM unnest(ARRAY['30 2 * * *', '30 * * * *']) schedule;
SELECT ticks('30 * * * *', '2026-10-25 04:00', -3);
SET TimeZone = 'Australia/Lord_Howe';
SELECT ticks('45 * * * *', '2026-04-05 01:00', 3);
SET TimeZone = 'America/Santiago';
SELECT ticks('0 0 * * *', '2026-09-04 12:00', 3);

SELECT split_part(refused(format('SELECT outbox._parse_cron(%L)', schedule)), E'\n', 1) FROM unnest(ARRAY[
    '', '* * * *', '* * * * * *', '60 * * * *', '* 24 * * *', '* * 0 * *', '* * * 13 *', '* * * * 8', '* * * * monday',
    '*/0 * * * *', '*/99999999999 * * * *', '5-1 * * * *', '1,,2 * * * *', '-1 * * * *', '* * L * ?', '0 0 30,31 2 *',
    '@reboot']) schedule;
\i sql/include/finish.sql
