#pragma once

#include "pg/server.hpp"

extern "C" {
#include "access/heapam_xlog.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogreader.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "replication/reorderbuffer.h"
#include "replication/slot.h"
#include "replication/snapbuild.h"
#include "storage/lock.h"
#include "utils/acl.h"
#include "utils/guc.h"
#include "utils/syscache.h"
#if PG_VERSION_NUM >= 160000
#include "utils/relfilenumbermap.h"
#else
#include "utils/relfilenodemap.h"
#endif
}

// Where PostgreSQL 15 to 18 differ. All of it runs inside pg::call().
namespace outbox::pg {

#if PG_VERSION_NUM >= 170000
inline HeapTuple decoded_tuple(HeapTuple tuple) {
    return tuple;
}
#else
inline HeapTuple decoded_tuple(ReorderBufferTupleBuf* buffer) {
    return buffer != nullptr ? &buffer->tuple : nullptr;
}
#endif

// For a set of wait events that outlives transactions.
inline auto lasting_wait_set_owner() {
#if PG_VERSION_NUM >= 170000
    return nullptr;
#else
    return TopMemoryContext;
#endif
}

#if PG_VERSION_NUM >= 160000
using FileLocator = RelFileLocator;
#else
using FileLocator = RelFileNode;
#endif

struct RelationFile {
#if PG_VERSION_NUM >= 160000
    explicit RelationFile(const FileLocator& file)
        : tablespace(file.spcOid), database(file.dbOid), number(file.relNumber) {}
#else
    explicit RelationFile(const FileLocator& file)
        : tablespace(file.spcNode), database(file.dbNode), number(file.relNode) {}
#endif

    // Unique within a database, and never 0.
    std::uint64_t key() const {
        return std::uint64_t{tablespace} << 32 | number;
    }

    Oid tablespace;
    Oid database;
    Oid number;
};

// Of a heap record.
inline RelationFile changed_file(XLogReaderState* reader) {
#if PG_VERSION_NUM >= 160000
    return RelationFile(XLogRecGetBlock(reader, 0)->rlocator);
#else
    return RelationFile(XLogRecGetBlock(reader, 0)->rnode);
#endif
}

// Of the catalog row that a NEW_CID record is about.
inline RelationFile catalog_file(const xl_heap_new_cid& record) {
#if PG_VERSION_NUM >= 160000
    return RelationFile(record.target_locator);
#else
    return RelationFile(record.target_node);
#endif
}

// The same, from the change that decoding makes of that record.
inline FileLocator catalog_file(const ReorderBufferChange& change) {
#if PG_VERSION_NUM >= 160000
    return change.data.tuplecid.locator;
#else
    return change.data.tuplecid.node;
#endif
}

// By RelationFile::key().
inline Oid relation_of_file(std::uint64_t key) {
#if PG_VERSION_NUM >= 160000
    return RelidByRelfilenumber(static_cast<Oid>(key >> 32), static_cast<Oid>(key));
#else
    return RelidByRelfilenode(static_cast<Oid>(key >> 32), static_cast<Oid>(key));
#endif
}

inline Snapshot builder_snapshot(SnapBuild* builder) {
#if PG_VERSION_NUM >= 160000
    return SnapBuildGetOrBuildSnapshot(builder);
#else
    return SnapBuildGetOrBuildSnapshot(builder, InvalidTransactionId);
#endif
}

// Before it spills a transaction, 18 looks it up in the commit log, and discards it unless it is there.
inline void mark_committed([[maybe_unused]] ReorderBufferTXN& transaction) {
#if PG_VERSION_NUM >= 180000
    transaction.txn_flags |= RBTXN_IS_COMMITTED;
#endif
}

// When 18 discards a rolled-back transaction instead of spilling it, it marks the subtransactions as
// streamed. At their abort record it would then fail, every time, for lack of a streaming callback.
inline void ignore_streamed_aborts([[maybe_unused]] ReorderBuffer* buffer) {
#if PG_VERSION_NUM >= 180000
    buffer->stream_abort = [](ReorderBuffer*, ReorderBufferTXN*, XLogRecPtr) {};
#endif
}

inline void note_commit(SnapBuild* builder, XLogRecPtr lsn, TransactionId xid,
                        const xl_xact_parsed_commit& commit) {
#if PG_VERSION_NUM >= 160000
    SnapBuildCommitTxn(builder, lsn, xid, commit.nsubxacts, commit.subxacts, commit.xinfo);
#else
    SnapBuildCommitTxn(builder, lsn, xid, commit.nsubxacts, commit.subxacts);
#endif
}

// A failover slot, where the server has them.
inline void create_ephemeral_slot(const char* name) {
#if PG_VERSION_NUM >= 170000
    ReplicationSlotCreate(name, true, RS_EPHEMERAL, false, true, false);
#else
    ReplicationSlotCreate(name, true, RS_EPHEMERAL, false);
#endif
}

// For a copied slot, which no process holds. A copy is not a failover slot by itself.
inline void enable_failover([[maybe_unused]] const char* name) {
    [[maybe_unused]] const bool failover = true;
#if PG_VERSION_NUM >= 180000
    ReplicationSlotAlter(name, &failover, nullptr);
#elif PG_VERSION_NUM >= 170000
    ReplicationSlotAlter(name, failover);
#endif
}

inline void acquire_slot(const char* name) {
#if PG_VERSION_NUM >= 180000
    ReplicationSlotAcquire(name, true, true);
#else
    ReplicationSlotAcquire(name, true);
#endif
}

// Whether every standby in synchronized_standby_slots has the WAL up to `lsn`.
inline bool standbys_have([[maybe_unused]] XLogRecPtr lsn) {
#if PG_VERSION_NUM >= 170000
    return StandbySlotsHaveCaughtup(lsn, DEBUG1);
#else
    return true;
#endif
}

inline bool owns_database(Oid database) {
#if PG_VERSION_NUM >= 160000
    return object_ownercheck(DatabaseRelationId, database, GetUserId());
#else
    return pg_database_ownercheck(database, GetUserId());
#endif
}

inline bool may_create_databases() {
#if PG_VERSION_NUM >= 160000
    return have_createdb_privilege();
#else
    HeapTuple role = SearchSysCacheCopy1(AUTHOID, ObjectIdGetDatum(GetUserId()));
    return superuser() || (role != nullptr && reinterpret_cast<Form_pg_authid>(GETSTRUCT(role))->rolcreatedb);
#endif
}

inline bool holds_lock(Oid relation, LOCKMODE mode) {
    LOCKTAG tag;
    SET_LOCKTAG_RELATION(tag, MyDatabaseId, relation);
#if PG_VERSION_NUM >= 170000
    return LockHeldByMe(&tag, mode, false);
#else
    return LockHeldByMe(&tag, mode);
#endif
}

// For this process, above whatever a database's owner has set. Passes over a setting the server lacks.
inline void force_setting(const char* name, const char* value) {
    if (GetConfigOption(name, true, false) != nullptr)
        SetConfigOption(name, value, PGC_SUSET, PGC_S_OVERRIDE);
}

} // namespace outbox::pg
