-- What the session and its transaction are, see and allow.

-- Every dump sets both. Migration tools set the first alone.
CREATE FUNCTION outbox._is_restoring() RETURNS boolean
LANGUAGE sql STABLE
RETURN NOT current_setting('check_function_bodies')::boolean AND current_setting('client_min_messages') = 'warning';

CREATE FUNCTION outbox._allows_data_loss() RETURNS boolean
LANGUAGE sql STABLE RETURN nullif(current_setting('outbox.allow_data_loss', true), '')::boolean IS TRUE;

CREATE FUNCTION outbox._data_loss_hint() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'Let it run until outbox.wait_for_delivery() is true, or give up the events: SET outbox.allow_data_loss = on.';

CREATE FUNCTION outbox._full_xid(xid) RETURNS xid8
LANGUAGE c STRICT STABLE AS 'MODULE_PATHNAME', 'outbox_full_xid';

CREATE FUNCTION outbox._lock_as_object(relation regclass) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_lock_as_object';

CREATE FUNCTION outbox._has_old_snapshot() RETURNS boolean
LANGUAGE sql STABLE RETURN current_setting('transaction_isolation') IN ('repeatable read', 'serializable');

-- Like outbox._run_as(), for a query with one result. Even planning a query can run its table owner's code.
CREATE FUNCTION outbox._query_as(role regrole, query text) RETURNS text
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_query_as';
