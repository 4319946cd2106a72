-- Who may do what.
--
-- A management function outbox.name is the C function outbox_call_as_owner. It calls outbox._name with the
-- same arguments, as the extension's owner and with search_path pinned. That function must check what
-- outbox._caller() may do, and must leave anything that could run a user's code to outbox._run_as().

-- Outside a management function, these two describe the current user.
CREATE FUNCTION outbox._caller() RETURNS regrole
LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'outbox_caller';

CREATE FUNCTION outbox._caller_schema() RETURNS regnamespace
LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'outbox_caller_schema';

-- A security-restricted operation with search_path pinned and settings rolled back. Returns the row count.
CREATE FUNCTION outbox._run_as(role regrole, statement text) RETURNS bigint
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_run_as';

-- Calls a STABLE function of this schema, which then sees all that is committed at any isolation level.
CREATE FUNCTION outbox._check_latest(call text) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_check_latest';

-- Being an admin is having EXECUTE on this, so dumps, role membership and DROP ROLE need no help.
CREATE FUNCTION outbox._admin_privilege() RETURNS boolean
LANGUAGE sql RETURN true;

CREATE FUNCTION outbox._is_admin(role regrole) RETURNS boolean
LANGUAGE sql STABLE
RETURN has_function_privilege(role::oid, 'outbox._admin_privilege()'::regprocedure::oid, 'EXECUTE');

CREATE FUNCTION outbox._require_admin() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT outbox._is_admin(outbox._caller()) THEN
        PERFORM outbox._fail('42501', format('role %s may not manage pg_outbox', outbox._caller()),
            format('A superuser can allow it: SELECT outbox.grant_admin(%L);', outbox._caller()));
    END IF;
END $$;

-- `action` completes "permission denied to".
CREATE FUNCTION outbox._require_superuser(action text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_roles WHERE oid = outbox._caller() AND rolsuper) THEN
        PERFORM outbox._fail('42501', format('permission denied to %s', action), 'Only a superuser may do this.');
    END IF;
END $$;

-- Today's owner, whatever the snapshot.
CREATE FUNCTION outbox._owner(relation regclass) RETURNS regrole
LANGUAGE c STRICT STABLE AS 'MODULE_PATHNAME', 'outbox_table_owner';

CREATE FUNCTION outbox._require_owner(relation regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._check_given('relation', relation);
    IF outbox._owner(relation) IS NULL THEN
        PERFORM outbox._fail('42P01', format('relation with OID %s does not exist', relation::oid),
                             'Give the name of a table.');
    ELSIF NOT pg_has_role(outbox._caller()::oid, outbox._owner(relation)::oid, 'USAGE') THEN
        PERFORM outbox._fail('42501', format('must be owner of table %s', relation),
                             format('It belongs to role %s.', outbox._owner(relation)));
    END IF;
END $$;

-- `mode` is as in pg_locks. Any but AccessShareLock takes in the table's partitions, unless `alone`.
CREATE FUNCTION outbox._lock_table(relation regclass, mode text, alone boolean DEFAULT false) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_lock_table';

-- Only the owner gets to wait for the lock, and the table may change hands meanwhile.
CREATE FUNCTION outbox._lock_own_table(relation regclass, mode text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._require_owner(relation);
    PERFORM outbox._lock_table(relation, mode);
    PERFORM outbox._require_owner(relation);
END $$;

CREATE FUNCTION outbox._grant_admin(role regrole) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._require_superuser('grant the management of pg_outbox');
    PERFORM outbox._check_given('role', role);
    EXECUTE format('GRANT EXECUTE ON FUNCTION outbox._admin_privilege() TO %I', pg_get_userbyid(role));
END $$;

CREATE FUNCTION outbox.grant_admin(role regrole) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.grant_admin IS
    'Lets a role manage its own streams, and outboxes and captures on tables it owns';

CREATE FUNCTION outbox._revoke_admin(role regrole) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._require_superuser('revoke the management of pg_outbox');
    PERFORM outbox._check_given('role', role);
    EXECUTE format('REVOKE EXECUTE ON FUNCTION outbox._admin_privilege() FROM %I', pg_get_userbyid(role));
END $$;

CREATE FUNCTION outbox.revoke_admin(role regrole) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_call_as_owner';
COMMENT ON FUNCTION outbox.revoke_admin IS 'Undoes grant_admin; what the role has set up keeps working';

CREATE FUNCTION outbox._refuse_non_owners() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_refuse_strangers';

CREATE FUNCTION outbox._invalidate_caches() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'outbox_invalidate_caches';
