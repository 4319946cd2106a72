#pragma once

#include <optional>
#include <string>

namespace outbox::slot {

// Examines a slot that the server has from before its promotion: one that it synchronized, that a cluster
// manager copied, or that is left from its own time as primary. outbox._slot_loss() judges the position.
// This shows that
//  - the WAL from the slot's restart_lsn is here, and can be read on this server's timeline;
//  - decoding has a consistent snapshot by the stored position. The primary's snapshot files do not come
//    with a copy, and the server silently passes over whatever commits before it has built another;
//  - the former primary has removed no catalog row that decoding from that position needs.
//
// Returns what is wrong, to follow "its replication slot". Nothing if all is well, or it is no such slot.
std::optional<std::string> examine_if_inherited(const std::string& name);

} // namespace outbox::slot
