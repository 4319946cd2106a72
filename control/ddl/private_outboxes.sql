-- The outbox of a capture, an aggregate or a publisher holds copies of other tables' rows. It shows them to nobody
-- who was not given them by a GRANT.

-- The tables whose rows an outbox gets. `columns` is NULL for all. A query is followed through views, but not
-- through functions. `is_owners` is false for the publisher of a role that may only insert into the outbox: such a
-- role does not get to decide who reads it.
CREATE VIEW outbox._outbox_sources (outbox, source, columns, is_owners) AS
    SELECT c.outbox, c.relation, CASE WHEN c.columns IS NOT NULL THEN c.columns || c.key_columns END, true
    FROM outbox._captures c
    UNION ALL
    SELECT c.outbox, a.child, a.columns, true
    FROM outbox._aggregate_children a JOIN outbox._captures c USING (relation, event_type)
    UNION ALL (
        WITH RECURSIVE used (outbox, is_owners, relation, number) AS (
            SELECT q.outbox, q.is_owners, refobjid, refobjsubid
            FROM (SELECT p.outbox, p.stored_query, pg_has_role(p.owner::oid, relowner, 'USAGE') AS is_owners
                  FROM outbox._publishers p JOIN pg_class ON oid = p.outbox
                  UNION ALL SELECT c.outbox, c.query, true FROM outbox._captures c WHERE c.query IS NOT NULL) q
            JOIN pg_depend ON (classid, objid, refclassid)
                            = ('pg_proc'::regclass, outbox._query_function(q.stored_query), 'pg_class'::regclass)
            UNION
            SELECT used.outbox, used.is_owners, refobjid, refobjsubid
            FROM used JOIN pg_rewrite r ON ev_class = used.relation AND ev_type = '1'
            JOIN pg_depend ON (classid, objid, refclassid) = (r.tableoid, r.oid, 'pg_class'::regclass))
        SELECT used.outbox, used.relation::regclass, array_agg(attname) FILTER (WHERE attname IS NOT NULL),
               bool_or(used.is_owners)
        FROM used LEFT JOIN pg_attribute ON (attrelid, attnum) = (used.relation, used.number)
        GROUP BY 1, 2);

-- Who, beside its owner, has been granted SELECT on an outbox or a column of it. 0 is PUBLIC. `is_default` says that
-- ALTER DEFAULT PRIVILEGES gives the same on new tables there, so that perhaps nobody has chosen it for this one.
CREATE FUNCTION outbox._grantees(outbox regclass) RETURNS TABLE (role oid, is_default boolean)
LANGUAGE sql STABLE ROWS 2
BEGIN ATOMIC
    SELECT DISTINCT given.grantee,
           EXISTS (SELECT FROM pg_default_acl, aclexplode(defaclacl) usual
                   WHERE defaclobjtype = 'r' AND defaclnamespace IN (0, c.relnamespace)
                     AND pg_has_role(defaclrole, c.relowner, 'USAGE')
                     AND (usual.grantee, usual.privilege_type) = (given.grantee, 'SELECT'))
    FROM pg_class c,
         LATERAL (SELECT c.relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) acls (acl),
         aclexplode(acl) given
    WHERE c.oid = outbox AND given.privilege_type = 'SELECT' AND given.grantee <> c.relowner;
END;

-- What keeps a role from some of these values of the table itself, or NULL.
CREATE FUNCTION outbox._rule_against(role oid, source regclass, columns name[]) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT CASE WHEN relrowsecurity AND outbox._sees_every_row(role, source) IS NOT TRUE THEN 'row security'
                    WHEN NOT has_any_column_privilege(role_name, source, 'SELECT') THEN 'privileges'
                    WHEN EXISTS (SELECT FROM pg_attribute
                                 WHERE attrelid = source AND attnum > 0 AND NOT attisdropped
                                   AND (columns IS NULL OR attname = ANY (columns))
                                   AND NOT has_column_privilege(role_name, source, attnum, 'SELECT'))
                        THEN 'column privileges' END
        FROM pg_class, LATERAL (SELECT CASE role WHEN 0 THEN 'public' ELSE pg_get_userbyid(role) END) r (role_name)
        WHERE oid = source);

-- The grants on outboxes through which a role reads values that the source table hides from it. An outbox with a policy
-- of the user's is left out, since that policy may hide them too.
CREATE VIEW outbox._passing_grants AS
    SELECT s.outbox, s.source, g.role, g.is_default, rule
    FROM outbox._outbox_sources s, outbox._grantees(s.outbox) g,
         outbox._rule_against(g.role, s.source, s.columns) rule
    WHERE rule IS NOT NULL
      AND NOT EXISTS (SELECT FROM pg_policy JOIN pg_class c ON c.oid = polrelid
                      WHERE polrelid = s.outbox AND polname <> outbox._policy_name() AND relrowsecurity);

-- Revokes the SELECT that default privileges gave on an outbox, when it gets its first capture or publisher. An outbox
-- that create_event_type() or a restore made has such grants, and they would now expose another table's rows. A grant
-- that is made later was somebody's choice, and stays.
CREATE FUNCTION outbox._revoke_default_grants(outbox regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    roles text := (SELECT string_agg(DISTINCT outbox._role_name(role), ', ') FROM outbox._grantees($1) WHERE is_default);
BEGIN
    IF roles IS NOT NULL AND pg_has_role(outbox._caller()::oid, outbox._owner($1)::oid, 'USAGE')
       AND (SELECT count(*) FROM outbox._captures c WHERE c.outbox = $1)
           + (SELECT count(*) FROM outbox._publishers p WHERE p.outbox = $1) = 1 THEN
        PERFORM outbox._run_as(outbox._caller(), format('REVOKE SELECT ON %s FROM %s CASCADE', $1, roles));
        PERFORM outbox._warn(format('revoked SELECT on outbox %s from %s', $1, roles),
            format('If that is wanted: GRANT SELECT ON %s TO %s;', $1, roles),
            detail => 'Default privileges give it, and the outbox now gets the rows of other tables.');
    END IF;
END $$;

-- False also if the outbox's owner has turned row security off again.
CREATE FUNCTION outbox._lacks_row_security(outbox regclass) RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_class WHERE oid = outbox AND NOT relrowsecurity)
   AND NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = outbox AND polname = outbox._policy_name());

-- Enables row security on an outbox, with the extension's policy. This runs with the extension's privileges, because
-- the outbox's owner may lack USAGE on the outbox's schema or on schema outbox.
CREATE FUNCTION outbox._give_row_security(outbox regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._lock_table($1, 'AccessExclusiveLock') WHERE outbox._lacks_row_security($1);
    IF outbox._lacks_row_security($1) THEN
        EXECUTE outbox._row_security_sql($1);
        -- The schema's owner could have made the name mean another table.
        PERFORM outbox._fail('55000', format('outbox %s was renamed meanwhile', $1), 'Run the statement again.')
        WHERE NOT EXISTS (SELECT FROM pg_policy JOIN pg_class c ON c.oid = polrelid
                          WHERE polrelid = $1 AND polname = outbox._policy_name() AND relrowsecurity);
        UPDATE outbox._loaded_outboxes SET has_policy = true WHERE relation = $1 AND outbox._is_loading_dump();
    END IF;
END $$;

-- These quote rows, in an error or as the place of a job. Row security without a policy keeps pg_read_all_data out.
ALTER TABLE outbox._jobs ENABLE ROW LEVEL SECURITY;
ALTER TABLE outbox._publisher_runs ENABLE ROW LEVEL SECURITY;

-- So do these two, which are dumped. They get it only when the first outbox does, because pg_dump then needs
-- BYPASSRLS, as it does for that outbox.
CREATE FUNCTION outbox._hide_quoted_rows() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT (SELECT relrowsecurity FROM pg_class WHERE oid = 'outbox._dead_letters'::regclass) THEN
        ALTER TABLE outbox._backfills ENABLE ROW LEVEL SECURITY;
        ALTER TABLE outbox._dead_letters ENABLE ROW LEVEL SECURITY;
    END IF;
END $$;

-- Whether this session is restoring a dump. A current dump creates each outbox's policy itself, and would fail if we
-- had already made it. A dump of 0.1.0 has no such policies; its outboxes are those in outbox._loaded_outboxes.
CREATE FUNCTION outbox._is_loading_dump() RETURNS boolean
LANGUAGE sql STABLE RETURN outbox._is_restoring() AND NOT current_setting('row_security')::boolean;

-- A dump of 0.1.0 may turn out to have the owner's own row security on an outbox. That keeps granted roles out too,
-- so the policy must go again.
CREATE FUNCTION outbox._take_back_policies(outboxes regclass[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    secured regclass;
BEGIN
    FOR secured IN DELETE FROM outbox._loaded_outboxes WHERE relation = ANY (outboxes) AND has_policy RETURNING relation
    LOOP
        EXECUTE format('DROP POLICY IF EXISTS %I ON %s', outbox._policy_name(), secured);
    END LOOP;
END $$;

-- Gives an outbox row security if one of its source tables has it. It is called when the outbox gets a source. In a
-- serial restore, tables get their row security only later; in a parallel one they may have it already.
CREATE FUNCTION outbox._inherit_row_security(outbox regclass) RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    IF (NOT (outbox._is_loading_dump() AND current_setting('application_name') = 'pg_restore')
        OR $1 IN (SELECT relation FROM outbox._loaded_outboxes))
       AND EXISTS (SELECT FROM outbox._outbox_sources s
                   WHERE s.outbox = $1 AND is_owners AND (SELECT relrowsecurity FROM pg_class WHERE oid = s.source)) THEN
        PERFORM outbox._give_row_security($1);
    END IF;
END $$;

-- In a parallel restore, several sessions could each give row security to several tables. They would deadlock, or miss
-- each other's changes. So they first take the lock under which outbox._follow_declaration() loads the registry.
CREATE FUNCTION outbox._take_turn_in_restore() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF outbox._is_loading_dump() AND outbox._is_admin(quote_ident(session_user)::regrole) THEN
        PERFORM outbox._lock_as_object('outbox._outboxes');
    END IF;
END $$;

CREATE FUNCTION outbox._follow_sources() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM outbox._take_turn_in_restore();
    IF tg_table_name = '_outboxes' THEN
        PERFORM outbox._hide_quoted_rows() FROM pg_class WHERE oid = NEW.relation AND relrowsecurity;
        PERFORM outbox._inherit_row_security(relation) FROM outbox._loaded_outboxes
        WHERE relation = NEW.relation AND outbox._is_loading_dump();
    ELSIF tg_table_name = '_aggregate_children' THEN
        PERFORM outbox._inherit_row_security(c.outbox) FROM outbox._captures c
        WHERE (c.relation, c.event_type) = (NEW.relation, NEW.event_type);
    ELSE
        PERFORM outbox._revoke_default_grants(NEW.outbox) WHERE NEW.outbox IS DISTINCT FROM OLD.outbox;
        PERFORM outbox._inherit_row_security(NEW.outbox);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER follow_sources AFTER INSERT ON outbox._outboxes
    FOR EACH ROW EXECUTE FUNCTION outbox._follow_sources();
CREATE TRIGGER follow_sources AFTER INSERT ON outbox._captures
    FOR EACH ROW EXECUTE FUNCTION outbox._follow_sources();
CREATE TRIGGER follow_sources AFTER INSERT ON outbox._aggregate_children
    FOR EACH ROW EXECUTE FUNCTION outbox._follow_sources();
CREATE TRIGGER follow_sources AFTER INSERT ON outbox._publishers
    FOR EACH ROW EXECUTE FUNCTION outbox._follow_sources();
CREATE TRIGGER follow_changed_sources AFTER UPDATE ON outbox._captures
    FOR EACH ROW WHEN (OLD.query IS DISTINCT FROM NEW.query) EXECUTE FUNCTION outbox._follow_sources();
CREATE TRIGGER follow_changed_sources AFTER UPDATE ON outbox._publishers
    FOR EACH ROW WHEN ((OLD.outbox, OLD.stored_query) <> (NEW.outbox, NEW.stored_query))
    EXECUTE FUNCTION outbox._follow_sources();

-- After ALTER TABLE. `is_enabling` says that it had ENABLE ROW LEVEL SECURITY.
CREATE FUNCTION outbox._follow_row_security(is_enabling boolean) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    secured regclass[] := ARRAY(
        SELECT objid FROM pg_event_trigger_ddl_commands()
        WHERE classid = 'pg_class'::regclass
          AND (SELECT relrowsecurity AND relnamespace <> 'outbox'::regnamespace FROM pg_class WHERE oid = objid));
BEGIN
    IF secured = '{}' THEN
        RETURN;
    END IF;
    PERFORM outbox._hide_quoted_rows() FROM outbox._outboxes WHERE relation = ANY (secured);
    PERFORM outbox._take_back_policies(secured) WHERE is_enabling AND outbox._is_loading_dump();
    PERFORM outbox._give_row_security(s.outbox) FROM outbox._outbox_sources s
    WHERE s.source = ANY (secured) AND is_owners
      AND (NOT outbox._is_loading_dump() OR s.outbox IN (SELECT relation FROM outbox._loaded_outboxes))
    ORDER BY s.outbox;
END $$;

-- Streams know the extension's policy by its name, so they would pass a condition that was put into that one.
CREATE FUNCTION outbox._keep_own_policy() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._fail('42501', format('policy "%s" of outbox %s belongs to pg_outbox', polname, relation),
                         format('Create your own, which then decides: CREATE POLICY name ON %s USING (...);', relation))
    FROM pg_event_trigger_ddl_commands() JOIN pg_policy p ON (classid, objid) = (p.tableoid, p.oid)
    JOIN outbox._outboxes ON relation = polrelid
    WHERE polname = outbox._policy_name();
END $$;

-- A policy of the user's takes an outbox from the streams of the roles that it applies to, and they get it back when
-- the policy is dropped. That of a dropped table has no table left to name.
CREATE FUNCTION outbox._after_policy_drop() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._after_readers_change(array_agg(secured::oid))
    FROM (SELECT to_regclass(format('%I.%I', address_names[1], address_names[2]))
          FROM pg_event_trigger_dropped_objects() WHERE object_type = 'policy' OFFSET 0) tables (secured)
    WHERE secured IS NOT NULL HAVING count(*) > 0;
END $$;
