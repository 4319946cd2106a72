#include "extension/capture/event_target.hpp"

#include "extension/capture/waiting_events.hpp"
#include "pg/catalog/extension_version.hpp"

extern "C" {
#include "access/table.h"
#include "utils/rel.h"
}

namespace outbox {

void EventTarget::add(Oid outbox, const NewEvent& event, Oid role) const {
    pg::make_way_for_update();
    // An event that waits keeps this lock too, so no other session can drop its outbox meanwhile.
    Relation table = table_open(outbox, RowExclusiveLock);
    if (waiting_ != nullptr)
        waiting_->note_event(outbox, event, role);
    else
        add_event(table, event, OidIsValid(role) ? role : table->rd_rel->relowner);
    table_close(table, NoLock);
}

} // namespace outbox
