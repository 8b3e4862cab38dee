-- Describes the tables named by $1 (schemas, NULL for the search path) and $2, as JSON.
-- $3 holds the publication's name.
SELECT wanted.n, json_build_object(
    'oid', t.oid::int8,
    'sql_name', format('%I.%I', s.nspname, t.relname),
    'kind', t.relkind,
    'columns', coalesce(columns.json, '[]'),
    'unique_indexes', coalesce(indexes.json, '[]'),
    'leaves', coalesce(leaves.json, '[]'),
    'has_inheritance_children',
        t.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = t.oid),
    'has_triggers', effects.triggers,
    'cascades', effects.cascades,
    'row_security', t.relrowsecurity,
    'policies', CASE WHEN t.relrowsecurity AND row_security_active(t.oid) THEN coalesce((
        SELECT json_agg(json_build_object(
            'oid', oid::int8,
            'sql_name', quote_ident(polname),
            'command', polcmd,
            'permissive', polpermissive,
            'tree', polqual::text
        ) ORDER BY oid)
        FROM pg_policy WHERE polrelid = t.oid AND EXISTS (
            SELECT FROM unnest(polroles) AS role
            WHERE CASE WHEN role = 0 THEN true ELSE pg_has_role(role, 'USAGE') END)
    ), '[]') END,
    'sql_role', quote_ident(current_user),
    'may_select_all', has_table_privilege(t.oid, 'SELECT'),
    'may_insert', has_any_column_privilege(t.oid, 'INSERT'),
    'may_update', has_any_column_privilege(t.oid, 'UPDATE'),
    'may_delete', has_table_privilege(t.oid, 'DELETE'),
    'time_zone', current_setting('TimeZone'),
    'settings', (SELECT concat_ws(' ', current_setting('DateStyle'),
        current_setting('IntervalStyle'), current_setting('extra_float_digits'),
        current_setting('bytea_output'), current_setting('lc_monetary'))),
    'login_settings', (
        SELECT coalesce(string_agg(setting, ' ' ORDER BY setdatabase, setrole, setting), '')
        FROM pg_db_role_setting, unnest(setconfig) AS setting
        WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
          AND setrole IN (0, (SELECT oid FROM pg_roles WHERE rolname = session_user))),
    -- Not read, but it makes the catalog differ: a new function may be one that a `where` names.
    'newest_function', (SELECT max(oid) FROM pg_proc),
    'server_version', current_setting('server_version_num')::int,
    -- The start time sets apart a restored or promoted server, which may lack cached rows.
    'signature', encode(sha256(convert_to(concat_ws(' ',
        replace(to_json(pg_postmaster_start_time() AT TIME ZONE 'UTC') #>> '{}', 'T', ' ') || '+00',
        current_database(), t.oid, columns.signature, leaves.signature, effects,
        CASE WHEN t.relrowsecurity THEN concat(current_user, t.relforcerowsecurity, ARRAY(
            SELECT concat(oid, polqual, polroles) FROM pg_policy WHERE polrelid = t.oid ORDER BY oid
        )) END), 'UTF8')), 'hex')
)::text
FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS wanted(schema, name, n)
JOIN pg_class t ON t.oid = CASE
    WHEN wanted.schema IS NULL THEN to_regclass(quote_ident(wanted.name))::oid
    ELSE (SELECT c.oid FROM pg_class c JOIN pg_namespace ns ON ns.oid = c.relnamespace
          WHERE c.relname = wanted.name::name AND ns.nspname = wanted.schema::name
            AND has_schema_privilege(ns.oid, 'USAGE'))
    END
JOIN pg_namespace s ON s.oid = t.relnamespace
-- pg_partition_tree would lock each partition, and so wait behind any DDL.
CROSS JOIN LATERAL (
    WITH RECURSIVE tree(oid) AS (
        SELECT t.oid UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid
    )
    SELECT array_agg(oid) AS oids FROM tree
) family
CROSS JOIN LATERAL (
    SELECT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (family.oids) AND NOT tgisinternal)
            OR t.relhasrules AS triggers,
        EXISTS (SELECT FROM pg_constraint WHERE confrelid = ANY (family.oids)
                AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))) AS cascades
) effects
CROSS JOIN LATERAL (
    SELECT json_agg(json_build_object(
            'name', a.attname,
            'declared_type', format_type(a.atttypid, a.atttypmod),
            'base_type', format_type(base.oid, -1),
            'base_oid', base.oid::int8,
            'modifier', base.modifier,
            'enum_labels', (SELECT json_agg(enumlabel ORDER BY oid) FROM pg_enum
                            WHERE enumtypid = base.oid),
            'deterministic', coalesce(
                (SELECT collisdeterministic FROM pg_collation WHERE oid = a.attcollation), true),
            'generated', a.attgenerated <> '',
            'identity_always', a.attidentity = 'a',
            'constrained', base.oid <> a.atttypid OR t.relkind = 'p' OR t.relispartition
                OR EXISTS (SELECT FROM pg_constraint WHERE conrelid = t.oid AND contype <> 'n'
                           AND conkey && ARRAY[a.attnum, 0::int2])
                OR EXISTS (SELECT FROM pg_index WHERE indrelid = t.oid AND (
                    indexprs IS NOT NULL OR indisunique AND (
                        indpred IS NOT NULL OR a.attnum = ANY (indkey)))),
            'may_select', has_column_privilege(t.oid, a.attnum, 'SELECT')
        ) ORDER BY a.attnum) AS json,
        string_agg(concat_ws(' ', a.attnum, a.attname, a.atttypid, a.atttypmod, a.attcollation,
            (SELECT adbin FROM pg_attrdef
             WHERE adrelid = t.oid AND adnum = a.attnum AND a.attgenerated <> ''),
            ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid IN (base.oid, base.element)
                  ORDER BY oid),
            ARRAY(SELECT concat(attname, atttypid) FROM pg_attribute
                  WHERE attrelid = base.composite ORDER BY attnum),
            -- The labels and attributes of types that lie deeper in a type of the user's.
            CASE WHEN base.oid >= 16384 THEN (
                WITH RECURSIVE within(oid) AS (
                    SELECT base.oid UNION
                    SELECT part FROM within JOIN pg_type y USING (oid), unnest(
                        ARRAY[y.typelem, y.typbasetype]
                        || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = y.typrelid)
                        || ARRAY(SELECT rngsubtype FROM pg_range WHERE y.oid IN (rngtypid, rngmultitypid))
                    ) AS part WHERE part >= 16384
                )
                SELECT string_agg(name, ' ' ORDER BY y.oid, place)
                FROM within JOIN pg_type y USING (oid), LATERAL (
                    SELECT enumlabel::text, oid::int8 FROM pg_enum
                    WHERE enumtypid = y.oid AND y.oid NOT IN (base.oid, base.element)
                    UNION ALL
                    SELECT concat(attname, atttypid), attnum FROM pg_attribute
                    WHERE attrelid = y.typrelid AND y.oid <> base.oid
                ) AS parts(name, place)
            ) END
        ), ',' ORDER BY a.attnum) AS signature
    FROM pg_attribute a
    CROSS JOIN LATERAL (
        WITH RECURSIVE chain(oid, modifier, parent, parent_modifier, element, composite) AS (
            SELECT oid, a.atttypmod, typbasetype, typtypmod, typelem, typrelid
            FROM pg_type WHERE oid = a.atttypid
            UNION ALL
            SELECT p.oid, chain.parent_modifier, typbasetype, typtypmod, typelem, typrelid
            FROM chain CROSS JOIN LATERAL (SELECT * FROM pg_type WHERE oid = chain.parent LIMIT 1) p
        )
        SELECT * FROM chain WHERE parent = 0
    ) base
    WHERE a.attrelid = t.oid AND a.attnum > 0 AND NOT a.attisdropped
) columns
CROSS JOIN LATERAL (
    SELECT json_agg(json_build_object(
        'columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = t.oid
                         AND attnum = ANY (i.indkey[0:i.indnkeyatts - 1]) ORDER BY attnum),
        'immediate', i.indimmediate
    ) ORDER BY i.indexrelid) AS json
    FROM pg_index i
    WHERE i.indrelid = t.oid AND i.indisunique AND i.indisvalid
      AND i.indpred IS NULL AND i.indexprs IS NULL
) indexes
CROSS JOIN LATERAL (
    SELECT json_agg(json_build_object(
            'oid', l.oid::int8,
            'sql_name', (SELECT format('%I.%I', nspname, l.relname) FROM pg_namespace
                         WHERE oid = l.relnamespace),
            'logged', l.relpersistence = 'p' AND l.relkind = 'r',
            'identity', streamed.identity,
            'membership', streamed.membership
        ) ORDER BY l.oid) AS json,
        string_agg(concat_ws(' ', l.oid, l.relfilenode, streamed,
            (SELECT xmin FROM pg_inherits WHERE inhrelid = l.oid LIMIT 1)
        ), ',' ORDER BY l.oid) AS signature
    FROM pg_class l
    CROSS JOIN LATERAL (
        SELECT ARRAY(
                SELECT attname FROM pg_attribute
                WHERE attrelid = l.oid AND attnum > 0 AND NOT attisdropped AND (
                    l.relreplident = 'f' OR EXISTS (
                        SELECT FROM pg_index i WHERE indrelid = l.oid AND indimmediate
                        AND attnum = ANY (i.indkey[0:i.indnkeyatts - 1]) AND CASE l.relreplident
                            WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END))
                ORDER BY attnum
            ) AS identity,
            -- Row filters and column lists arrived in Postgres 15, hence the detour through JSON.
            (SELECT concat(p.oid, '/', p.xmin, '/', r.oid)
             FROM pg_publication p
             LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid IN (l.oid, t.oid)
                AND to_jsonb(r) ->> 'prqual' IS NULL AND to_jsonb(r) ->> 'prattrs' IS NULL
             WHERE p.pubname = ($3::text[])[1]::name AND (p.puballtables OR r.oid IS NOT NULL)
               AND p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate
               AND NOT (p.pubviaroot AND l.relispartition)
               -- A partition's own filter holds even if its root is published whole.
               AND NOT EXISTS (
                   SELECT FROM pg_publication_rel own WHERE own.prpubid = p.oid AND own.prrelid = l.oid
                   AND coalesce(to_jsonb(own) ->> 'prqual', to_jsonb(own) ->> 'prattrs') IS NOT NULL)
             ORDER BY r.oid LIMIT 1
            ) AS membership
    ) streamed
    WHERE l.oid = ANY (family.oids) AND l.relkind <> 'p'
) leaves
ORDER BY wanted.n
