-- Secrets that are given as text. A table would pass them to every logical consumer, so outbox._sinks has them
-- masked. They are kept where the server keeps such credentials: in a user mapping, with an option per sink. Its
-- foreign server is a member of the extension, so pg_dump leaves them out, and pg_upgrade does not.

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_foreign_data_wrapper WHERE fdwname = 'pg_outbox') THEN
        CREATE FOREIGN DATA WRAPPER pg_outbox;
        CREATE SERVER pg_outbox FOREIGN DATA WRAPPER pg_outbox;
    END IF;
END $$;
COMMENT ON SERVER pg_outbox IS 'Its user mapping holds the secrets of pg_outbox''s sinks';

CREATE FUNCTION outbox._replace_secrets(has_mapping boolean, options text[]) RETURNS void
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'outbox_replace_secrets';

-- NULL forgets the sink's secrets.
CREATE FUNCTION outbox._store_secrets(sink text, secrets jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    stored text[] := (SELECT coalesce(umoptions, '{}') FROM pg_user_mapping JOIN pg_foreign_server s ON s.oid = umserver
                      WHERE srvname = 'pg_outbox' AND umuser = 0);
    wanted text[] := ARRAY(SELECT option FROM unnest(stored) option WHERE NOT starts_with(option, sink || '=')
                           UNION ALL SELECT sink || '=' || secrets::text WHERE secrets IS NOT NULL);
BEGIN
    IF wanted <> coalesce(stored, '{}') THEN
        PERFORM outbox._replace_secrets(stored IS NOT NULL, wanted);
    END IF;
END $$;

-- A trigger, so that it also takes the secrets from a dump or a publisher of 0.1.0 before they reach the WAL as a row.
-- A row that comes masked, as at a subscriber, keeps the secrets of the options that it leaves as they were.
CREATE FUNCTION outbox._move_secrets() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF tg_op = 'DELETE' THEN
        PERFORM outbox._store_secrets(OLD.name, NULL);
        RETURN OLD;
    ELSIF NEW.options <> NEW.public_options THEN
        PERFORM outbox._store_secrets(NEW.name, jsonb_object_agg(key, value))
        FROM jsonb_each(NEW.options) WHERE value IS DISTINCT FROM NEW.public_options -> key;
        NEW.options := NEW.public_options;
    ELSE
        PERFORM outbox._store_secrets(NEW.name, jsonb_object_agg(key, value))
        FROM jsonb_each(outbox._sink_options(NEW.name))
        WHERE value <> OLD.options -> key AND NEW.options -> key = OLD.options -> key;
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER move_secrets BEFORE INSERT OR UPDATE OR DELETE ON outbox._sinks
    FOR EACH ROW EXECUTE FUNCTION outbox._move_secrets();
ALTER TABLE outbox._sinks ENABLE ALWAYS TRIGGER move_secrets;

-- With the secrets that this database has. A function, because pg_read_all_data reads any view as its owner.
CREATE FUNCTION outbox._sink_options(sink text) RETURNS jsonb
LANGUAGE sql STABLE
RETURN (SELECT options || coalesce((SELECT option_value::jsonb
                                    FROM pg_user_mapping JOIN pg_foreign_server s ON s.oid = umserver,
                                         pg_options_to_table(umoptions)
                                    WHERE srvname = 'pg_outbox' AND umuser = 0 AND option_name = sink), '{}')
        FROM outbox._sinks WHERE name = sink);

CREATE FUNCTION outbox._refuse_masks(sink text, options text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF options <> '{}' THEN
        PERFORM outbox._fail('22023', format('sink "%s" lacks the secret of %s', sink, array_to_string(options, ', ')),
                             'Views and dumps have "********" in its place. Give the secret itself, in this call.');
    END IF;
END $$;
