#include "bgworker/slot/slot_start.hpp"

#include "pg/guard.hpp"

extern "C" {
#include "access/xact.h"
#include "replication/slot.h"
#include "storage/standbydefs.h"
}

namespace outbox::slot {
namespace {

// A slot starts at a list of running transactions.
TransactionId oldest_running_at(XLogReaderState* reader) {
    if (XLogRecGetRmid(reader) != RM_STANDBY_ID ||
        (XLogRecGetInfo(reader) & ~XLR_INFO_MASK) != XLOG_RUNNING_XACTS)
        elog(ERROR, "replication slot starts at an unexpected WAL record");
    return reinterpret_cast<const xl_running_xacts*>(XLogRecGetData(reader))->oldestRunningXid;
}

template <typename Note>
void note_if_commit(XLogReaderState* reader, const Note& note) {
    const uint8 info = XLogRecGetInfo(reader);
    const uint8 action = info & XLOG_XACT_OPMASK;
    if (XLogRecGetRmid(reader) != RM_XACT_ID ||
        (action != XLOG_XACT_COMMIT && action != XLOG_XACT_COMMIT_PREPARED))
        return;
    xl_xact_parsed_commit commit;
    ParseCommitRecord(info, reinterpret_cast<xl_xact_commit*>(XLogRecGetData(reader)), &commit);
    note(action == XLOG_XACT_COMMIT ? XLogRecGetXid(reader) : commit.twophase_xid);
    for (int i = 0; i < commit.nsubxacts; ++i)
        note(commit.subxacts[i]);
}

} // namespace

// The server has waited for every transaction that began before restart_lsn. So whichever of the later ones
// have committed, their commits lie between there and the start.
pg::Boundary start_boundary(XLogReaderState* reader) {
    const pg::FullXid next = pg::next_xid();
    const pg::FullXid oldest_running = pg::widen(pg::call([&] { return oldest_running_at(reader); }), next);
    std::vector<pg::FullXid> committed;
    const auto note = [&](TransactionId xid) {
        if (pg::widen(xid, next) >= oldest_running)
            committed.push_back(pg::widen(xid, next));
    };
    pg::call([&] {
        XLogBeginRead(reader, MyReplicationSlot->data.restart_lsn);
        do {
            CHECK_FOR_INTERRUPTS();
            char* problem = nullptr;
            if (XLogReadRecord(reader, &problem) == nullptr)
                elog(ERROR, "could not read WAL: %s", problem != nullptr ? problem : "no record");
            note_if_commit(reader, note);
        } while (reader->EndRecPtr < MyReplicationSlot->data.confirmed_flush);
    });
    return pg::Boundary::after(oldest_running, std::move(committed));
}

} // namespace outbox::slot
