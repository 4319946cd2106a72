#include "pg/internals/snapshot_builder.hpp"

extern "C" {
#include "replication/reorderbuffer.h"
#include "replication/snapbuild.h"
}

namespace outbox::pg::snapshot_builder {

bool can_read_catalogs(LogicalDecodingContext* context) {
    return SnapBuildCurrentState(context->snapshot_builder) == SNAPBUILD_CONSISTENT &&
           !SnapBuildXactNeedsSkip(context->snapshot_builder, context->reader->ReadRecPtr);
}

Snapshot current_snapshot(LogicalDecodingContext* context) {
#if PG_VERSION_NUM >= 160000
    return SnapBuildGetOrBuildSnapshot(context->snapshot_builder);
#else
    return SnapBuildGetOrBuildSnapshot(context->snapshot_builder, InvalidTransactionId);
#endif
}

// Every supported version has the fault: xact_decode() returns early before SNAPBUILD_FULL_SNAPSHOT.
#if PG_VERSION_NUM >= 190000
#error "check whether xact_decode() still passes over commits in the state SNAPBUILD_BUILDING_SNAPSHOT"
#endif

void note_early_catalog_change(LogicalDecodingContext* context, TransactionId xid,
                               const xl_xact_parsed_commit& commit) {
    SnapBuild* builder = context->snapshot_builder;
    const SnapBuildState state = SnapBuildCurrentState(builder);
    if (state != SNAPBUILD_BUILDING_SNAPSHOT && state != SNAPBUILD_FULL_SNAPSHOT)
        return;
    const XLogRecPtr lsn = context->reader->ReadRecPtr;
    ReorderBufferXidSetCatalogChanges(context->reorder, xid, lsn);
    for (int i = 0; i < commit.nsubxacts; ++i) {
        ReorderBufferAssignChild(context->reorder, xid, commit.subxacts[i], lsn);
        ReorderBufferXidSetCatalogChanges(context->reorder, commit.subxacts[i], lsn);
    }
    // From the next state on, the server passes commits to the builder itself.
    if (state != SNAPBUILD_BUILDING_SNAPSHOT)
        return;
#if PG_VERSION_NUM >= 160000
    SnapBuildCommitTxn(builder, lsn, xid, commit.nsubxacts, commit.subxacts, commit.xinfo);
#else
    SnapBuildCommitTxn(builder, lsn, xid, commit.nsubxacts, commit.subxacts);
#endif
}

} // namespace outbox::pg::snapshot_builder
