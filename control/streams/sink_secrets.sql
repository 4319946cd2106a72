-- Secrets that are given as text. A table would pass them to every logical consumer, so outbox._sinks has them
-- masked. They are kept where the server keeps such credentials: in a user mapping, with an option per sink. Its
-- foreign server is a member of the extension, so pg_dump leaves them out, and pg_upgrade does not.
--
-- Members of pg_read_all_data can read any catalog, so the mapping has each secret encrypted. The key is in
-- outbox._secrets_key, where row security keeps them out. A logical consumer sees that key, and not the mapping.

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

-- Encrypts and decrypts alike. Only a superuser can write the result, so it needs no authentication tag.
CREATE FUNCTION outbox._aes_256_ctr(data bytea, key bytea, nonce bytea) RETURNS bytea
LANGUAGE c IMMUTABLE STRICT AS 'MODULE_PATHNAME', 'outbox_aes_256_ctr';

-- In hex, a nonce of 16 bytes and then the encrypted JSON.
CREATE FUNCTION outbox._encrypt_secret(secret jsonb) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    nonce bytea := uuid_send(gen_random_uuid());
BEGIN
    INSERT INTO outbox._secrets_key (key) VALUES (uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()))
    ON CONFLICT DO NOTHING;
    RETURN encode(nonce || outbox._aes_256_ctr(convert_to(secret::text, getdatabaseencoding()), key, nonce), 'hex')
           FROM outbox._secrets_key;
END $$;

CREATE FUNCTION outbox._decrypt_secret(stored text) RETURNS jsonb
LANGUAGE sql STABLE STRICT
RETURN convert_from(outbox._aes_256_ctr(decode(substr(stored, 33), 'hex'), (SELECT key FROM outbox._secrets_key),
                                        decode(left(stored, 32), 'hex')),
                    getdatabaseencoding())::jsonb;

-- The mapping's options, each "sink={"option": "encrypted", ...}". NULL if there is no mapping.
CREATE FUNCTION outbox._stored_secrets() RETURNS text[]
LANGUAGE sql STABLE
RETURN (SELECT coalesce(umoptions, '{}') FROM pg_user_mapping JOIN pg_foreign_server s ON s.oid = umserver
        WHERE srvname = 'pg_outbox' AND umuser = 0);

-- NULL forgets the sink's secrets.
CREATE FUNCTION outbox._store_secrets(sink text, secrets jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    stored text[] := outbox._stored_secrets();
    wanted text[] := ARRAY(SELECT option FROM unnest(stored) option WHERE NOT starts_with(option, sink || '=')
                           UNION ALL SELECT sink || '=' || jsonb_object_agg(key, outbox._encrypt_secret(value))::text
                           FROM jsonb_each(secrets) HAVING count(*) > 0);
BEGIN
    IF wanted <> coalesce(stored, '{}') THEN
        PERFORM outbox._replace_secrets(stored IS NOT NULL, wanted);
    END IF;
END $$;

-- Before DROP EXTENSION. A mapping cannot be a member of the extension, so that would ask for CASCADE.
CREATE FUNCTION outbox._remove_secrets() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox._replace_secrets(outbox._stored_secrets() IS NOT NULL, '{}');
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
RETURN (SELECT options || coalesce((SELECT jsonb_object_agg(key, outbox._decrypt_secret(value))
                                    FROM pg_options_to_table(outbox._stored_secrets()),
                                         jsonb_each_text(option_value::jsonb)
                                    WHERE option_name = sink), '{}')
        FROM outbox._sinks WHERE name = sink);

CREATE FUNCTION outbox._refuse_masks(sink text, options text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF options <> '{}' THEN
        PERFORM outbox._fail('22023', format('sink "%s" lacks the secret of %s', sink, array_to_string(options, ', ')),
                             'Views and dumps have "********" in its place. Give the secret itself, in this call.');
    END IF;
END $$;
