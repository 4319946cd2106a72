// Writes the user mapping that holds the sinks' secrets; see control/streams/sink_secrets.sql. An ALTER USER
// MAPPING statement would show them to event triggers, and to whatever records statements.
#include <openssl/evp.h>

#include "extension/admin/caller.hpp"
#include "pg/guard.hpp"
#include "pg/internals/log_redaction.hpp"

extern "C" {
#include "access/reloptions.h"
#include "access/xact.h"
#include "commands/defrem.h"
}

namespace {

constexpr const char* server_name = "pg_outbox";

RoleSpec* everyone() {
    auto* role = makeNode(RoleSpec);
    role->roletype = ROLESPEC_PUBLIC;
    role->location = -1;
    return role;
}

void drop_mapping() {
    auto* statement = makeNode(DropUserMappingStmt);
    statement->user = everyone();
    statement->servername = pstrdup(server_name);
    RemoveUserMapping(statement);
    CommandCounterIncrement();
}

void create_mapping(List* options) {
    auto* statement = makeNode(CreateUserMappingStmt);
    statement->user = everyone();
    statement->servername = pstrdup(server_name);
    statement->options = options;
    CreateUserMapping(statement);
    CommandCounterIncrement();
}

} // namespace

// Takes whether there is a mapping, and the options of the next as an array of "name=value".
PG_OUTBOX_FUNCTION(outbox_replace_secrets) {
    outbox::require_superuser(fcinfo);
    if (PG_GETARG_BOOL(0))
        drop_mapping();
    if (List* options = untransformRelOptions(PG_GETARG_DATUM(1)))
        create_mapping(options);
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_aes_256_ctr) {
    const bytea* data = PG_GETARG_BYTEA_P(0);
    const bytea* key = PG_GETARG_BYTEA_P(1);
    const bytea* nonce = PG_GETARG_BYTEA_P(2);
    if (VARSIZE(key) - VARHDRSZ != 32 || VARSIZE(nonce) - VARHDRSZ != 16)
        ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED), errmsg("a sink's stored secret is damaged"),
                errhint("Drop the sink and create it again."));
    auto* result = static_cast<bytea*>(palloc(VARSIZE(data)));
    SET_VARSIZE(result, VARSIZE(data));

    const auto bytes = [](const bytea* value) { return reinterpret_cast<unsigned char*>(VARDATA(value)); };
    EVP_CIPHER_CTX* cipher = EVP_CIPHER_CTX_new();
    int length = 0;
    const bool is_done =
        cipher != nullptr &&
        EVP_EncryptInit_ex(cipher, EVP_aes_256_ctr(), nullptr, bytes(key), bytes(nonce)) == 1 &&
        EVP_EncryptUpdate(cipher, bytes(result), &length, bytes(data),
                          static_cast<int>(VARSIZE(data) - VARHDRSZ)) == 1;
    EVP_CIPHER_CTX_free(cipher);
    if (!is_done)
        elog(ERROR, "OpenSSL could not apply AES-256-CTR");
    PG_RETURN_BYTEA_P(result);
}

PG_OUTBOX_FUNCTION(outbox_hide_statement) {
    outbox::require_superuser(fcinfo);
    outbox::pg::log_redaction::hide_current_statement();
    PG_RETURN_VOID();
}
