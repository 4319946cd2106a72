-- All that CREATE EXTENSION pg_outbox makes, a row per fact, without OIDs.
WITH members AS (
    SELECT classid, objid, pg_describe_object(classid, objid, 0) AS name
    FROM pg_depend JOIN pg_extension e ON refclassid = e.tableoid AND refobjid = e.oid
    WHERE extname = 'pg_outbox' AND deptype = 'e'
), relations AS (
    SELECT name, c.* FROM members JOIN pg_class c ON (classid, objid) = (c.tableoid, c.oid)
    UNION ALL
    SELECT name, c.* FROM members JOIN pg_class c ON (classid, objid, relkind) = ('pg_type'::regclass, reltype, 'c')
)
SELECT name, ROW('comment', description)::text
FROM members LEFT JOIN pg_description ON (classoid, objoid) = (classid, objid)
UNION ALL
SELECT name, ROW(CASE WHEN prokind <> 'a' THEN pg_get_functiondef(p.oid) END, proowner::regrole)::text
FROM members JOIN pg_proc p ON (classid, objid) = (p.tableoid, p.oid)
UNION ALL
SELECT name, privilege::text
FROM members
JOIN (SELECT tableoid, oid, nspacl FROM pg_namespace
      UNION ALL SELECT tableoid, oid, coalesce(proacl, acldefault('f', proowner)) FROM pg_proc
      UNION ALL SELECT tableoid, oid, coalesce(typacl, acldefault('T', typowner)) FROM pg_type
      UNION ALL SELECT tableoid, oid, coalesce(relacl, acldefault(translate(relkind, 'Sv', 'sr')::"char", relowner))
                FROM pg_class WHERE relkind IN ('r', 'v', 'S')
     ) acls (classid, objid, acl) USING (classid, objid),
     unnest(acl) privilege
UNION ALL
SELECT name, ROW(evtevent, evtfoid::regproc, evtenabled, evttags, evtowner::regrole)::text
FROM members JOIN pg_event_trigger t ON (classid, objid) = (t.tableoid, t.oid)
UNION ALL
SELECT name, ROW(typowner::regrole)::text
FROM members JOIN pg_type t ON (classid, objid) = (t.tableoid, t.oid)
UNION ALL
SELECT name, ROW(relkind, relpersistence, reloptions, relowner::regrole, relreplident, pg_get_viewdef(oid))::text
FROM relations
UNION ALL
-- What pg_dump takes for the extension's own privileges.
SELECT name, ROW('initially', nullif(objsubid, 0), privilege_type, grantee::regrole)::text
FROM members
LEFT JOIN pg_init_privs ON (classoid, objoid) = (classid, objid),
     aclexplode(coalesce(initprivs, CASE classid WHEN 'pg_proc'::regclass THEN acldefault('f', 10)
                                                 WHEN 'pg_type'::regclass THEN acldefault('T', 10) END))
WHERE grantee <> grantor
UNION ALL
SELECT name, ROW(rank() OVER (PARTITION BY attrelid ORDER BY attnum), attname, format_type(atttypid, atttypmod),
                 attcollation::regcollation, attnotnull, attstorage, attidentity, attacl,
                 pg_get_expr(adbin, adrelid))::text
FROM relations r
JOIN pg_attribute ON attrelid = r.oid AND attnum > 0 AND NOT attisdropped
LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
UNION ALL
SELECT name, pg_get_constraintdef(c.oid) FROM relations r JOIN pg_constraint c ON conrelid = r.oid
UNION ALL
SELECT name, pg_get_indexdef(indexrelid) FROM relations r JOIN pg_index ON indrelid = r.oid
UNION ALL
SELECT name, ROW(pg_get_triggerdef(t.oid), tgenabled)::text
FROM relations r JOIN pg_trigger t ON tgrelid = r.oid AND NOT tgisinternal
UNION ALL
SELECT name, (to_jsonb(s) - 'seqrelid')::text FROM relations r JOIN pg_sequence s ON seqrelid = r.oid
UNION ALL
SELECT name, ROW('dumped', condition)::text
FROM pg_extension, unnest(extconfig, extcondition) dumped (relation, condition) JOIN relations r ON r.oid = relation
