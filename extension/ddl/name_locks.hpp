#pragma once

#include "pg/server.hpp"

extern "C" {
#include "nodes/nodes.h"
}

// A rename must see every declaration of what it renames. It rewrites their labels, and notes the name that
// they give up. But an event trigger runs before the command waits for a table's lock, and renaming a schema
// takes no lock at all. So a rename first waits here for the transactions that are declaring something.
namespace outbox {

// At the start of any command, inside pg::call(). Locks nothing for a role that the command will refuse.
void lock_renamed_object(Node* command);

} // namespace outbox
