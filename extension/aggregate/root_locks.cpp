#include "extension/aggregate/root_locks.hpp"

#include <algorithm>
#include <span>

extern "C" {
#include "storage/lock.h"
}

namespace outbox {
namespace {

// The last field of our advisory lock tags. pg_advisory_lock() puts 1 or 2 there, so users cannot take these
// locks.
constexpr std::uint16_t root_space = 28514;
constexpr std::uint16_t aggregate_space = 28515;

struct Held {
    LOCKTAG tag;
    LOCKMODE mode;
};

Held* acquire(std::uint16_t space, Oid aggregate, std::uint32_t hash, LOCKMODE mode) {
    auto* lock = static_cast<Held*>(palloc(sizeof(Held)));
    SET_LOCKTAG_ADVISORY(lock->tag, MyDatabaseId, aggregate, hash, space);
    lock->mode = mode;
    LockAcquire(&lock->tag, mode, false, false);
    return lock;
}

} // namespace

void RootLocks::note(List*& aggregates, Oid aggregate) {
    MemoryContext outer = MemoryContextSwitchTo(memory_);
    aggregates = list_append_unique_oid(aggregates, aggregate);
    MemoryContextSwitchTo(outer);
    wants_more_ = true;
}

void RootLocks::want(Oid aggregate, std::uint32_t hash) {
    const Root root{aggregate, hash};
    const std::span known(roots_.data(), root_count_);
    if (list_member_oid(whole_, aggregate) || std::ranges::find(known, root) != known.end())
        return;
    if (root_count_ == most_roots) {
        want_all(aggregate);
        return;
    }
    roots_.at(root_count_++) = root;
    note(aggregates_, aggregate);
}

void RootLocks::want_all(Oid aggregate) {
    if (list_member_oid(whole_, aggregate))
        return;
    note(aggregates_, aggregate);
    note(whole_, aggregate);
    const auto is_covered = [&](const Root& root) { return root.aggregate == aggregate; };
    root_count_ = std::remove_if(roots_.begin(), roots_.begin() + root_count_, is_covered) - roots_.begin();
}

void RootLocks::acquire_wanted() {
    for (int i = 0; i < list_length(held_); ++i) {
        const auto& lock = *static_cast<const Held*>(list_nth(held_, i));
        LockRelease(&lock.tag, lock.mode, false);
    }
    MemoryContext outer = MemoryContextSwitchTo(memory_);
    held_ = NIL;
    list_sort(aggregates_, list_oid_cmp);
    for (int i = 0; i < list_length(aggregates_); ++i) {
        const Oid aggregate = list_nth_oid(aggregates_, i);
        const LOCKMODE mode = list_member_oid(whole_, aggregate) ? ExclusiveLock : ShareLock;
        held_ = lappend(held_, acquire(aggregate_space, aggregate, 0, mode));
    }
    const std::span roots(roots_.data(), root_count_);
    std::ranges::sort(roots);
    for (const Root& root : roots)
        held_ = lappend(held_, acquire(root_space, root.aggregate, root.hash, ExclusiveLock));
    MemoryContextSwitchTo(outer);
    wants_more_ = false;
}

} // namespace outbox
