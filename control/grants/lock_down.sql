-- Whatever is named with a leading underscore is internal. Nobody keeps a privilege on it, not even one
-- that ALTER DEFAULT PRIVILEGES gave. Exceptions are granted in later files.
-- In an update, the schema may also hold objects that are not the extension's.
DO $$
DECLARE
    members oid[] := ARRAY(
        SELECT objid FROM pg_depend JOIN pg_extension e ON (refclassid, refobjid) = (e.tableoid, e.oid)
        WHERE extname = 'pg_outbox' AND deptype = 'e');
    object text;
    grantee text;
BEGIN
    FOR object, grantee IN
        SELECT DISTINCT internal.object, CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END
        FROM (SELECT 'ROUTINE ' || oid::regprocedure, proowner, coalesce(proacl, acldefault('f', proowner))
              FROM pg_proc
              WHERE oid = ANY (members) AND pronamespace = 'outbox'::regnamespace AND starts_with(proname, '_')
              UNION ALL
              SELECT 'TABLE ' || oid::regclass, relowner, relacl
              FROM pg_class
              WHERE oid = ANY (members) AND relnamespace = 'outbox'::regnamespace AND starts_with(relname, '_')
             ) internal (object, owner, privileges),
             aclexplode(internal.privileges) acl
        WHERE acl.grantee <> internal.owner
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s', object, grantee);
    END LOOP;

    FOR grantee IN
        SELECT CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END
        FROM pg_namespace, aclexplode(nspacl) acl WHERE nspname = 'outbox' AND acl.grantee <> nspowner
    LOOP
        EXECUTE format('REVOKE CREATE ON SCHEMA outbox FROM %s', grantee);
    END LOOP;

    -- Revoking does not stop pg_write_all_data.
    FOR object IN
        SELECT oid::regclass FROM pg_class
        WHERE oid = ANY (members) AND relnamespace = 'outbox'::regnamespace AND relkind = 'r'
    LOOP
        EXECUTE format('CREATE TRIGGER refuse_non_owners BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %s '
                       'EXECUTE FUNCTION outbox._refuse_non_owners()', object);
        EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER refuse_non_owners', object);
    END LOOP;
END $$;
