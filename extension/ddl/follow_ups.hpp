#pragma once

#include "pg/server.hpp"

extern "C" {
#include "nodes/pg_list.h"
}

// Calls that the event trigger at the start of a command leaves for the one at its end. Commands can nest, so
// each has its own list. They last no longer than the transaction.
namespace outbox {

// Replaces the list, so that nothing is left of an earlier run of the same parse tree that failed.
void leave_follow_ups(const Node* command, const List* calls);

// Of C strings.
List* take_follow_ups(const Node* command);

} // namespace outbox
