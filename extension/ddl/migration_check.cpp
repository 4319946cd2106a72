// Judges a migration as a whole, when it commits; see control/ddl/table_swaps.sql. A deferred trigger would
// not do: SET CONSTRAINTS fires it early, and while it is pending the extension cannot be dropped.
#include "extension/admin/caller.hpp"
#include "extension/tables.hpp"
#include "pg/catalog/extension_version.hpp"
#include "pg/catalog/registry.hpp"
#include "pg/run_as.hpp"

extern "C" {
#include "access/xact.h"
#include "executor/spi.h"
#include "utils/snapmgr.h"
}

namespace outbox {
namespace {

bool is_check_due = false;

void check_migration() {
    if (!pg::extension_is_current())
        return;
    PushActiveSnapshot(GetTransactionSnapshot());
    pg::run_trusted_as(table_owner(pg::find_registry()), [] {
        SPI_connect();
        SPI_execute("SELECT outbox._check_swaps()", false, 0);
        SPI_finish();
    });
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
