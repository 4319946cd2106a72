#pragma once

namespace outbox {

// Has the events that are still owed added just before the commit or PREPARE, after all deferred triggers and
// constraints: those of captures that waited, and then those of aggregates. Inside pg::call().
void watch_transaction_end();

} // namespace outbox
