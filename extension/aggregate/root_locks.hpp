#pragma once

#include "pg/server.hpp"

#include <array>
#include <cstdint>

extern "C" {
#include "nodes/pg_list.h"
}

namespace outbox {

// The locks under which a transaction builds its aggregates' events. If two transactions each add a line to
// order 7, the second waits here until the first has committed, and so its event has both lines.
//
// A few roots are locked one by one, so that a prepared transaction holds up no other roots. For more, one
// lock stands for the whole aggregate, so that a million roots fit in the lock table. The locks are taken in
// one order and after all of the application's, so they cannot be part of a deadlock.
//
// Plain data that lives in the current memory context, used inside pg::call().
class RootLocks {
public:
    // An aggregate is known by its outbox. Equal keys must have equal hashes.
    void want(Oid aggregate, std::uint32_t hash);
    void want_all(Oid aggregate);

    bool holds_wanted() const { return !wants_more_; }
    // Until the transaction ends. What an earlier call took is released first, to keep the order.
    void acquire_wanted();

private:
    struct Root {
        Oid aggregate;
        std::uint32_t hash;

        auto operator<=>(const Root&) const = default;
    };

    // Half of the default max_locks_per_transaction.
    static constexpr std::size_t most_roots = 32;

    void note(List*& aggregates, Oid aggregate);

    MemoryContext memory_ = CurrentMemoryContext;
    std::array<Root, most_roots> roots_{};
    std::size_t root_count_ = 0;
    List* aggregates_ = NIL;
    List* whole_ = NIL;
    List* held_ = NIL;
    bool wants_more_ = false;
};

} // namespace outbox
