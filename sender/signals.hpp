#pragma once

#include <string_view>

#include "sender/descriptor.hpp"

// Where the postmaster is process 1 it reaps an orphaned sender, and takes any status but 0 for a crash
// that restarts the cluster. So the sender always exits with 0, and the relay sees its socket close.
namespace outbox::signals {

// Sets up every signal. The result becomes readable on SIGTERM, which the parent's death also sends.
Descriptor install();

// For a library's thread, which starts with all signals blocked: a blocked fault would bypass its handler.
void catch_faults_in_this_thread();

// Writes one line to the server's log. Safe in a signal handler.
[[noreturn]] void give_up(std::string_view reason, std::string_view detail = {});

} // namespace outbox::signals
