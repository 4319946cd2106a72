#pragma once

#include "pg/server.hpp"

extern "C" {
#include "nodes/pg_list.h"
}

namespace outbox {

// What the event trigger at the start of a command leaves for the one at its end.
struct CommandNotes {
    bool concerns_extension = false;
    List* follow_ups = NIL;               // calls, as C strings
    const char* privilege_gaps = nullptr; // the text of an array
};

// Commands can nest, so each has its own notes. This replaces those of an earlier run of the parse tree that
// failed.
void leave_notes(const Node* command, const CommandNotes& notes);

CommandNotes take_notes(const Node* command);

} // namespace outbox
