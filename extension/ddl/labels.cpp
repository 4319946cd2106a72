// The security label in which an outbox's declaration travels; see control/registry/labels.sql.
#include "extension/hooks.hpp"

#include "extension/admin/caller.hpp"
#include "extension/tables.hpp"
#include "pg/catalog/extension_version.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/xact.h"
#include "catalog/pg_class.h"
#include "commands/seclabel.h"
#include "utils/lsyscache.h"
}

namespace outbox {
namespace {

// What the label says is checked when the command ends, by outbox._adopt(). Without that, a forged one
// could reach a dump. pg_upgrade copies the labels along with the configuration.
void check_target(const ObjectAddress* object, const char* label) {
    if (label != nullptr && !IsBinaryUpgrade && !pg::entry(pg::extension_is_current))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("a label for pg_outbox needs version %s of the extension in this database",
                       PG_OUTBOX_VERSION),
                errhint("Create or update the extension first, or restore with --no-security-labels."));
    const bool is_relation = object->classId == RelationRelationId && object->objectSubId == 0;
    const char kind = is_relation ? get_rel_relkind(object->objectId) : '\0';
    if (kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("only a table can have a label for pg_outbox"),
                errhint("pg_outbox writes these labels itself, for pg_dump."));
}

} // namespace

void install_label_provider() {
    register_label_provider(label_provider, check_target);
}

} // namespace outbox

PG_OUTBOX_FUNCTION(outbox_label) {
    const ObjectAddress table{RelationRelationId, PG_GETARG_OID(0), 0};
    const char* label = GetSecurityLabel(&table, outbox::label_provider);
    if (label == nullptr)
        PG_RETURN_NULL();
    PG_RETURN_TEXT_P(cstring_to_text(label));
}

// Unlike SECURITY LABEL, this fires no event trigger and does not wait for a VACUUM of the table.
PG_OUTBOX_FUNCTION(outbox_set_label) {
    outbox::require_superuser(fcinfo);
    if (PG_ARGISNULL(0) || !OidIsValid(outbox::table_owner(PG_GETARG_OID(0))))
        PG_RETURN_VOID();
    const ObjectAddress table{RelationRelationId, PG_GETARG_OID(0), 0};
    SetSecurityLabel(&table, outbox::label_provider,
                     PG_ARGISNULL(1) ? nullptr : text_to_cstring(PG_GETARG_TEXT_PP(1)));
    CommandCounterIncrement();
    PG_RETURN_VOID();
}
