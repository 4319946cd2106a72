-- Row security keeps pg_read_all_data and pg_write_all_data from a table's rows, so it must keep them from the
-- table's outbox too. That gets a policy which admits any other role that has the privilege, so that GRANT is all
-- it takes. The policy stands back as soon as the outbox has one of the user's.

CREATE FUNCTION outbox._policy_name() RETURNS name
LANGUAGE sql IMMUTABLE RETURN '!outbox:granted';

-- Not internal, because users' dumps name it. Everyone may read what it reads.
CREATE FUNCTION outbox.is_granted(role name, relation regclass, privilege text) RETURNS boolean
LANGUAGE sql STABLE PARALLEL SAFE
RETURN NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = relation AND polpermissive AND polname <> '!outbox:granted')
   AND (NOT pg_has_role(role, 'pg_read_all_data', 'USAGE') AND NOT pg_has_role(role, 'pg_write_all_data', 'USAGE')
        OR EXISTS (SELECT FROM (SELECT coalesce(relacl, acldefault('r', relowner)) FROM pg_class WHERE oid = relation
                                UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = relation) acls (acl),
                               aclexplode(acl)
                   WHERE privilege_type = privilege AND (grantee = 0 OR pg_has_role(role, grantee, 'USAGE'))));
COMMENT ON FUNCTION outbox.is_granted IS 'The policy of an outbox whose table has row security';

-- Whether row security hides no row of the table from the role.
CREATE FUNCTION outbox._sees_every_row(role oid, relation oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN (SELECT NOT c.relrowsecurity OR r.rolsuper OR r.rolbypassrls
               OR NOT c.relforcerowsecurity AND pg_has_role(r.oid, c.relowner, 'USAGE')
               OR ARRAY(SELECT polname FROM pg_policy WHERE polrelid = c.oid) = ARRAY[outbox._policy_name()]
                  AND outbox.is_granted(r.rolname, c.oid, 'SELECT')
        FROM pg_roles r, pg_class c WHERE r.oid = role AND c.oid = relation);

-- The statements that give an outbox that policy.
CREATE FUNCTION outbox._row_security_sql(outbox regclass) RETURNS text
LANGUAGE sql STABLE
RETURN concat(
    CASE WHEN NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = outbox AND polname = outbox._policy_name()) THEN
        format(E'CREATE POLICY %I ON %s\n    USING ((SELECT outbox.is_granted(current_user, %2$L, ''SELECT'')))\n'
               '    WITH CHECK ((SELECT outbox.is_granted(current_user, %2$L, ''INSERT'')));\n',
               outbox._policy_name(), outbox) END,
    format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY;', outbox));
