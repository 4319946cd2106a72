-- A table of register_cdc with the former default operations gets the present ones, so that its consumers hear of a
-- TRUNCATE.
UPDATE outbox._outboxes SET operations = '{insert,update,delete,truncate}'
WHERE cdc AND operations = '{insert,update,delete}';
SELECT outbox._review_coverage();

SELECT outbox._follow_key(o) FROM outbox._outboxes o WHERE cdc;
