-- catch_up.after.sql reads these copies, which go with the update's other temporary objects.
CREATE TEMP TABLE old_horizons AS TABLE outbox._horizons;
CREATE TEMP TABLE old_replays AS TABLE outbox._replays;
DROP FUNCTION outbox._delivered_below;
DROP TABLE outbox._horizons, outbox._replays;

ALTER SEQUENCE outbox._replay_requests RENAME TO _request_numbers;
ALTER TABLE outbox._leaves RENAME TO _members;
ALTER TABLE outbox._members RENAME leaf TO member;
ALTER TABLE outbox._members RENAME CONSTRAINT _leaves_pkey TO _members_pkey;
ALTER TABLE outbox._members ADD changed_by xid8;
