-- Keeps what users have granted and revoked on the extension's objects, called their "choices" here:
--   1. note_choices() records how today's privileges differ from those of the installed version.
--   2. reset_privileges() undoes them all, and the definitions give those of a fresh installation.
--   3. restore_choices() makes the users' choices again, outside the update script.
-- The server records what a script grants as the extension's own, and pg_dump leaves that out. So without these steps,
-- a user's grant could be missing from every later dump.

CREATE TEMP VIEW member_privileges AS
    SELECT m.*, CASE kind WHEN 'VIEW' THEN 'TABLE' ELSE kind END || ' ' || identity AS target, owner,
           coalesce(acl, acldefault(code, owner)) AS acl, acldefault(code, owner) AS default_acl
    FROM members m
    JOIN (SELECT tableoid, oid, 'n'::"char", nspowner, nspacl FROM pg_namespace
          UNION ALL SELECT tableoid, oid, 'f', proowner, proacl FROM pg_proc
          UNION ALL SELECT tableoid, oid, CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner, relacl
                    FROM pg_class
          UNION ALL SELECT tableoid, oid, 'T', typowner, typacl FROM pg_type
         ) o (catalog, object, code, owner, acl) USING (catalog, object);

CREATE TEMP TABLE choices (
    catalog      regclass,
    object       oid,
    name         name,
    column_name  name,
    grantor      oid,    -- NULL is the owner
    grantee      oid,
    privilege    text,
    is_grantable boolean,
    is_granted   boolean,
    place        bigint  -- in its ACL, where a grant option comes before its use
);

CREATE FUNCTION pg_temp.role_name(role oid) RETURNS text
LANGUAGE sql RETURN CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END;

CREATE FUNCTION pg_temp.note_choices() RETURNS void
LANGUAGE sql AS $$
    WITH objects AS MATERIALIZED (TABLE member_privileges),
    present AS (
        SELECT catalog, object, name, column_name, nullif(grantor, owner) AS grantor, grantee, privilege_type,
               is_grantable, ordinality
        FROM (SELECT catalog, object, name, owner, NULL::name AS column_name, acl FROM objects
              UNION ALL
              SELECT catalog, object, name, owner, attname, attacl
              FROM objects JOIN pg_attribute ON (catalog, object) = ('pg_class'::regclass, attrelid)
              WHERE NOT attisdropped) acls,
             aclexplode(acl) WITH ORDINALITY
        WHERE grantee <> owner),
    -- The script names no ordinary role. One that is recorded here came by ALTER DEFAULT PRIVILEGES.
    initial AS (
        SELECT catalog, object, name, grantee, privilege_type
        FROM objects LEFT JOIN pg_init_privs ON (classoid, objoid, objsubid) = (catalog, object, 0),
             aclexplode(coalesce(initprivs, default_acl))
        WHERE grantee = 0 OR starts_with(pg_get_userbyid(grantee), 'pg_'))
    INSERT INTO choices
    SELECT catalog, object, name, column_name, grantor, grantee, privilege_type, is_grantable, true, ordinality
    FROM present
    WHERE column_name IS NOT NULL OR is_grantable
       OR (catalog, object, grantee, privilege_type) NOT IN (
           SELECT catalog, object, grantee, privilege_type FROM initial)
    UNION ALL
    SELECT catalog, object, name, NULL, NULL, grantee, privilege_type, false, false, 0
    FROM initial
    WHERE (catalog, object, grantee, privilege_type) NOT IN (
        SELECT catalog, object, grantee, privilege_type FROM present WHERE column_name IS NULL)
$$;

-- Gives one object of the extension, or all, the privileges that a new object has where no default privileges are set.
CREATE FUNCTION pg_temp.reset_privileges(of_catalog regclass DEFAULT NULL, of_object oid DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT concat('REVOKE ALL ON ' || target || ' FROM ' || grantees || ' CASCADE;',
                      CASE WHEN kind IN ('ROUTINE', 'TYPE') THEN 'GRANT ALL ON ' || target || ' TO PUBLIC' END)
        FROM member_privileges,
             LATERAL (SELECT array_agg(attacl::text) FROM pg_attribute
                      WHERE (catalog, object) = ('pg_class'::regclass, attrelid) AND attacl IS NOT NULL
                        AND NOT attisdropped) c (column_acls),
             LATERAL (SELECT string_agg(DISTINCT pg_temp.role_name(grantee), ', ')
                      FROM unnest(column_acls || acl::text) acls (list), aclexplode(list::aclitem[])
                      WHERE grantee <> owner) g (grantees)
        WHERE (of_object IS NULL OR (catalog, object) = (of_catalog, of_object))
          AND NOT (acl @> default_acl AND default_acl @> acl AND column_acls IS NULL)
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

-- A choice stays with its object. If that was replaced, it passes to the new ones of the same name.
CREATE FUNCTION pg_temp.restore_choices() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    choice record;
BEGIN
    FOR choice IN
        WITH objects AS MATERIALIZED (TABLE member_privileges)
        SELECT c.*, m.target, m.owner
        FROM choices c JOIN objects m ON m.catalog = c.catalog AND m.object = c.object
        UNION ALL
        SELECT c.*, m.target, m.owner
        FROM choices c JOIN objects m ON m.catalog = c.catalog AND m.name = c.name
        WHERE (c.catalog, c.object) NOT IN (SELECT catalog, object FROM objects)
          AND (m.catalog, m.object) NOT IN (SELECT catalog, object FROM former)
        -- Revoking comes last, as whoever grants needs the schema. A column may need the grant option of its table.
        ORDER BY is_granted DESC, column_name NULLS FIRST, place
    LOOP
        CONTINUE WHEN choice.column_name IS NOT NULL AND NOT EXISTS (
            SELECT FROM pg_attribute
            WHERE attrelid = substring(choice.target FROM ' (.*)')::regclass AND attname = choice.column_name);
        PERFORM pg_temp.run_outside_script(coalesce(choice.grantor, choice.owner), format(
            CASE WHEN choice.is_granted THEN 'GRANT %s %s ON %s TO %s %s' ELSE 'REVOKE %s %s ON %s FROM %s %s' END,
            choice.privilege, '(' || quote_ident(choice.column_name) || ')', choice.target,
            pg_temp.role_name(choice.grantee), CASE WHEN choice.is_grantable THEN 'WITH GRANT OPTION' END));
    END LOOP;
END $$;
