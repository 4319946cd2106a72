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

// A FileLocator, with the same names in each version.
struct RelationLocator {
#if PG_VERSION_NUM >= 160000
    explicit RelationLocator(const FileLocator& locator)
        : tablespace(locator.spcOid), database(locator.dbOid), relfilenode(locator.relNumber) {}
#else
    explicit RelationLocator(const FileLocator& locator)
        : tablespace(locator.spcNode), database(locator.dbNode), relfilenode(locator.relNode) {}
#endif

    // The relfilenode with its tablespace. That is unique within a database, and never 0.
    std::uint64_t key() const {
        return std::uint64_t{tablespace} << 32 | relfilenode;
    }

    Oid tablespace;
    Oid database;
    Oid relfilenode;
};

// Of a heap record.
inline RelationLocator changed_relation(XLogReaderState* reader) {
#if PG_VERSION_NUM >= 160000
    return RelationLocator(XLogRecGetBlock(reader, 0)->rlocator);
#else
    return RelationLocator(XLogRecGetBlock(reader, 0)->rnode);
#endif
}

// Of the catalog row that a NEW_CID record is about.
inline RelationLocator changed_catalog(const xl_heap_new_cid& record) {
#if PG_VERSION_NUM >= 160000
    return RelationLocator(record.target_locator);
#else
    return RelationLocator(record.target_node);
#endif
}

// By RelationLocator::key().
inline Oid relation_by_relfilenode(std::uint64_t key) {
#if PG_VERSION_NUM >= 160000
    return RelidByRelfilenumber(static_cast<Oid>(key >> 32), static_cast<Oid>(key));
#else
    return RelidByRelfilenode(static_cast<Oid>(key >> 32), static_cast<Oid>(key));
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
