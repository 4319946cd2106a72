-- The outbox of a capture, an aggregate or a publisher holds copies of other tables' rows. It shows them to nobody
-- who was not given them by a GRANT.

-- The tables whose rows an outbox gets. `columns` is NULL for all. A query is followed through views, but not
-- through functions.
CREATE VIEW outbox._outbox_sources (outbox, source, columns) AS
    SELECT c.outbox, c.relation, CASE WHEN c.columns IS NOT NULL THEN c.columns || c.key_columns END
    FROM outbox._captures c
    UNION ALL
    SELECT c.outbox, a.child, a.columns
    FROM outbox._aggregate_children a JOIN outbox._captures c USING (relation, event_type)
    UNION ALL (
        WITH RECURSIVE used (outbox, relation, number) AS (
            SELECT q.outbox, refobjid, refobjsubid
            FROM (SELECT p.outbox, p.stored_query FROM outbox._publishers p
                  UNION ALL SELECT c.outbox, c.query FROM outbox._captures c WHERE c.query IS NOT NULL) q
            JOIN pg_depend ON (classid, objid, refclassid)
                            = ('pg_proc'::regclass, outbox._query_function(q.stored_query), 'pg_class'::regclass)
            UNION
            SELECT used.outbox, refobjid, refobjsubid
            FROM used JOIN pg_rewrite r ON ev_class = used.relation AND ev_type = '1'
            JOIN pg_depend ON (classid, objid, refclassid) = (r.tableoid, r.oid, 'pg_class'::regclass))
        SELECT used.outbox, used.relation::regclass, array_agg(attname) FILTER (WHERE attname IS NOT NULL)
        FROM used LEFT JOIN pg_attribute ON (attrelid, attnum) = (used.relation, used.number)
        GROUP BY 1, 2);

CREATE FUNCTION outbox._role_name(role oid) RETURNS text
LANGUAGE sql STABLE RETURN CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END;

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

-- The grants on outboxes that show what a table's own rules hide. An outbox with a policy of the user's has rules too.
CREATE VIEW outbox._passing_grants AS
    SELECT s.outbox, s.source, g.role, g.is_default, rule
    FROM outbox._outbox_sources s, outbox._grantees(s.outbox) g,
         outbox._rule_against(g.role, s.source, s.columns) rule
    WHERE rule IS NOT NULL
      AND NOT EXISTS (SELECT FROM pg_policy JOIN pg_class c ON c.oid = polrelid
                      WHERE polrelid = s.outbox AND polname <> outbox._policy_name() AND relrowsecurity);

CREATE FUNCTION outbox._revoke_all(outbox regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    roles text := (SELECT string_agg(DISTINCT outbox._role_name(grantee), ', ')
                   FROM pg_class, aclexplode(relacl) WHERE oid = $1 AND grantee <> relowner);
BEGIN
    IF roles IS NOT NULL THEN
        PERFORM outbox._run_as(outbox._owner($1), format('REVOKE ALL ON %s FROM %s', $1, roles));
    END IF;
END $$;

-- For an outbox that create_event_type() has made, and that now gets a table's rows.
CREATE FUNCTION outbox._revoke_default_grants(outbox regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    roles text;
BEGIN
    IF EXISTS (SELECT FROM outbox._grantees($1) WHERE is_default) THEN
        SELECT string_agg(DISTINCT outbox._role_name(role), ', ') INTO roles
        FROM outbox._passing_grants g WHERE g.outbox = $1 AND is_default;
    END IF;
    IF roles IS NOT NULL THEN
        PERFORM outbox._run_as(outbox._owner($1), format('REVOKE SELECT ON %s FROM %s CASCADE', $1, roles));
        RAISE WARNING 'revoked SELECT on outbox % from %', $1, roles USING
            DETAIL = 'Default privileges give it, and it would show rows that their own table does not.',
            HINT = format('If that is wanted: GRANT SELECT ON %s TO %s;', $1, roles);
    END IF;
END $$;

-- Leaves an outbox alone whose owner has turned row security on, or off again.
CREATE FUNCTION outbox._give_row_security(outbox regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_class WHERE oid = $1 AND NOT relrowsecurity)
       AND NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = $1 AND polname = outbox._policy_name()) THEN
        PERFORM outbox._run_as(outbox._owner($1), outbox._row_security_sql($1));
    END IF;
END $$;

-- These can quote an outbox's rows, so they get row security when the first outbox does. Not before, because pg_dump
-- then needs BYPASSRLS, as it does for that outbox.
CREATE FUNCTION outbox._hide_quoted_rows() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    holder regclass;
BEGIN
    FOR holder IN
        SELECT oid FROM pg_class
        WHERE oid = ANY ('{outbox._dead_letters,outbox._backfills,outbox._publisher_runs,outbox._jobs}'::regclass[])
          AND NOT relrowsecurity ORDER BY relname
    LOOP
        EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', holder);
    END LOOP;
END $$;

-- When an outbox has got a source.
CREATE FUNCTION outbox._protect_outbox(outbox regclass) RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    PERFORM outbox._revoke_default_grants($1);
    IF EXISTS (SELECT FROM outbox._outbox_sources s JOIN pg_class c ON c.oid = s.source
               WHERE s.outbox = $1 AND relrowsecurity) THEN
        PERFORM outbox._give_row_security($1);
    END IF;
END $$;

CREATE FUNCTION outbox._follow_sources() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_TABLE_NAME = '_aggregate_children' THEN
        PERFORM outbox._protect_outbox(c.outbox) FROM outbox._captures c
        WHERE (c.relation, c.event_type) = (NEW.relation, NEW.event_type);
    ELSIF TG_TABLE_NAME <> '_outboxes' THEN
        PERFORM outbox._protect_outbox(NEW.outbox);
    ELSIF (SELECT relrowsecurity FROM pg_class WHERE oid = NEW.relation) THEN
        PERFORM outbox._hide_quoted_rows();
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
    FOR EACH ROW WHEN ((OLD.relation, OLD.query) IS DISTINCT FROM (NEW.relation, NEW.query))
    EXECUTE FUNCTION outbox._follow_sources();
CREATE TRIGGER follow_changed_sources AFTER UPDATE ON outbox._publishers
    FOR EACH ROW WHEN ((OLD.outbox, OLD.stored_query) <> (NEW.outbox, NEW.stored_query))
    EXECUTE FUNCTION outbox._follow_sources();

CREATE FUNCTION outbox._follow_row_security() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    secured regclass[];
BEGIN
    IF to_regclass('outbox._outboxes') IS NULL THEN
        RETURN; -- the schema is being renamed, which is refused
    ELSIF tg_tag <> 'ALTER TABLE' THEN
        -- A policy of the user's takes an outbox from the streams of roles that it applies to.
        PERFORM outbox._review_coverage() WHERE EXISTS (TABLE outbox._live_states);
        RETURN;
    END IF;
    secured := ARRAY(SELECT c.oid FROM pg_event_trigger_ddl_commands() JOIN pg_class c ON (classid, objid) = (c.tableoid, c.oid)
                     WHERE relrowsecurity AND relnamespace <> 'outbox'::regnamespace);
    IF secured = '{}' THEN
        RETURN;
    ELSIF EXISTS (SELECT FROM outbox._outboxes WHERE relation = ANY (secured)) THEN
        PERFORM outbox._hide_quoted_rows();
    END IF;
    -- A dump goes on to create the outbox's policy itself.
    IF NOT outbox._is_restoring() OR current_setting('row_security')::boolean THEN
        PERFORM outbox._give_row_security(s.outbox) FROM outbox._outbox_sources s WHERE s.source = ANY (secured);
    END IF;
END $$;

CREATE EVENT TRIGGER outbox_watch_row_security ON ddl_command_end
    WHEN TAG IN ('ALTER TABLE', 'CREATE POLICY', 'DROP POLICY') EXECUTE FUNCTION outbox._follow_row_security();
ALTER EVENT TRIGGER outbox_watch_row_security ENABLE ALWAYS;
