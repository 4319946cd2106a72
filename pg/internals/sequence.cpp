#include "pg/internals/sequence.hpp"

extern "C" {
#include "access/generic_xlog.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/xlog.h"
#include "commands/sequence.h"
#include "storage/bufmgr.h"
#include "utils/rel.h"
}

// The page means what it does to nextval(), which column defaults call on the same sequence: the WAL has
// last_value + log_cnt, so that many more values can be handed out before a crash could repeat one.
namespace outbox::pg {
namespace {

constexpr int64 values_logged_ahead = 32;

FormData_pg_sequence_data& state_on(Page page) {
    HeapTupleData tuple{};
    tuple.t_data =
        reinterpret_cast<HeapTupleHeader>(PageGetItem(page, PageGetItemId(page, FirstOffsetNumber)));
    return *reinterpret_cast<Form_pg_sequence_data>(GETSTRUCT(&tuple));
}

void set_state(Page page, int64 last_value, int64 logged_ahead) {
    FormData_pg_sequence_data& state = state_on(page);
    state.last_value = last_value;
    state.log_cnt = logged_ahead;
    state.is_called = true;
}

} // namespace

int64 next_value_quietly(Oid sequence) {
    Relation relation = relation_open(sequence, RowExclusiveLock);
    const ::Buffer buffer = ReadBuffer(relation, 0);
    LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
    Page page = BufferGetPage(buffer);
    const FormData_pg_sequence_data& state = state_on(page);
    if (state.last_value >= PG_INT64_MAX - values_logged_ahead)
        ereport(ERROR, errcode(ERRCODE_SEQUENCE_GENERATOR_LIMIT_EXCEEDED),
                errmsg("sequence \"%s\" has reached its end", RelationGetRelationName(relation)));

    const int64 value = state.last_value + (state.is_called ? 1 : 0);
    int64 logged_ahead = state.log_cnt - 1;
    // Recovery never sees a record from before the last checkpoint.
    if (logged_ahead < 0 || !state.is_called || PageGetLSN(page) <= GetRedoRecPtr()) {
        logged_ahead = values_logged_ahead;
        GenericXLogState* record = GenericXLogStart(relation);
        set_state(GenericXLogRegisterBuffer(record, buffer, GENERIC_XLOG_FULL_IMAGE), value + logged_ahead,
                  0);
        GenericXLogFinish(record);
    }
    MarkBufferDirty(buffer);
    set_state(page, value, logged_ahead);
    UnlockReleaseBuffer(buffer);
    relation_close(relation, NoLock);
    return value;
}

} // namespace outbox::pg
