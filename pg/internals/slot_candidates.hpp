#pragma once

#include "pg/server.hpp"

extern "C" {
#include "access/transam.h"
#include "replication/slot.h"
}

// While it decodes, the server notes in the acquired slot a later catalog_xmin and a later restart_lsn. Each
// such candidate takes effect once the slot is confirmed up to a certain position. No function reports them,
// so these read the slot's fields. Only the process that has the slot changes them, so that needs no lock.
namespace outbox::pg {

namespace detail {

inline bool takes_effect_by(XLogRecPtr candidate, XLogRecPtr lsn) {
    return candidate != InvalidXLogRecPtr && candidate <= lsn;
}

} // namespace detail

// The slot's catalog_xmin once it is confirmed up to `lsn`.
inline TransactionId catalog_xmin_at(XLogRecPtr lsn) {
    const ReplicationSlot& slot = *MyReplicationSlot;
    const bool takes_candidate = detail::takes_effect_by(slot.candidate_xmin_lsn, lsn) &&
                                 TransactionIdIsValid(slot.candidate_catalog_xmin);
    return takes_candidate ? slot.candidate_catalog_xmin : slot.data.catalog_xmin;
}

// Whether confirming the slot up to `lsn` would let go of WAL or of catalog rows.
inline bool has_slot_candidate_at(XLogRecPtr lsn) {
    return detail::takes_effect_by(MyReplicationSlot->candidate_xmin_lsn, lsn) ||
           detail::takes_effect_by(MyReplicationSlot->candidate_restart_valid, lsn);
}

} // namespace outbox::pg
