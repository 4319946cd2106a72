// Judges a migration as a whole, when it commits; see control/ddl/table_swaps.sql. A deferred trigger would
// not do: SET CONSTRAINTS fires it early, and while it is pending the extension cannot be dropped.
#include "extension/ddl/own_sql.hpp"
#include "extension/tables.hpp"
#include "pg/catalog/extension_version.hpp"
#include "pg/catalog/registry.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/xact.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

bool is_check_due = false;

void check_migration() {
    if (!pg::extension_is_current())
        return;
    PushActiveSnapshot(GetTransactionSnapshot());
    call_own(table_owner(pg::find_registry()), "_check_swaps()");
    PopActiveSnapshot();
}

void before_commit(XactEvent event, void* /*argument*/) {
    if (std::exchange(is_check_due, false) &&
        (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE))
        pg::entry(check_migration);
}

} // namespace
} // namespace outbox

// The callback is registered here, because the library need not be preloaded.
PG_OUTBOX_FUNCTION(outbox_check_swaps_at_commit) {
    static bool is_registered = false;
    if (!std::exchange(is_registered, true))
        RegisterXactCallback(outbox::before_commit, nullptr);
    outbox::is_check_due = true;
    PG_RETURN_VOID();
}
