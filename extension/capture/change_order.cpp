#include "extension/capture/change_order.hpp"

#include <algorithm>

#include "common/key_turns.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "port/pg_bswap.h"
}

namespace outbox {
namespace {

auto order_of(const KeyChange& change) {
    return std::pair(change.command, change.events.end);
}

KeyStep<TupleAddress> step_of(const KeyChange& change, bool omits_passing_rows) {
    return {change.kind == KeyChange::Kind::arrival ? TupleAddress{} : change.before,
            change.kind == KeyChange::Kind::departure ? TupleAddress{} : change.after, omits_passing_rows};
}

} // namespace

struct ChangeOrder::Scratch {
    Buffer record;
    std::string key;
    std::vector<KeyChange> changes; // of that key
    std::vector<KeyStep<TupleAddress>> steps;
    std::vector<std::size_t> turns;
};

ChangeOrder::ChangeOrder(bool has_constraint, bool omits_passing_rows)
    : has_constraint_(has_constraint), omits_passing_rows_(omits_passing_rows),
      scratch_(pg::make_in<Scratch>(CurrentMemoryContext)) {}

void ChangeOrder::add(std::string_view key, const KeyChange& change) {
    if (key.empty()) {
        place(change, change);
        return;
    }
    // With its length in front, no key is the start of another, so equal keys end up together.
    Buffer& record = scratch_->record;
    record.clear();
    record.append(bytes_of(static_cast<std::uint32_t>(key.size())));
    record.append(bytes_of(era_));
    record.append(key);
    record.append(bytes_of(change));
    by_key_.add(record.view());
}

// Puts `change` where `at` belongs, after whatever was put there before.
void ChangeOrder::place(const KeyChange& change, const KeyChange& at) {
    Buffer& record = scratch_->record;
    record.clear();
    record.append(bytes_of(pg_hton32(at.command)));
    record.append(bytes_of(pg_hton64(at.events.end)));
    record.append(bytes_of(pg_hton64(placed_++)));
    record.append(bytes_of(change.events));
    by_place_.add(record.view());
}

// Gives the changes of one key their places among all changes. Each keeps its own place, unless one that must
// precede it is later. It then goes right after that one.
void ChangeOrder::place_changes_of_key() {
    std::vector<KeyChange>& changes = scratch_->changes;
    std::ranges::sort(changes, {}, order_of);
    scratch_->steps.clear();
    for (const KeyChange& change : changes)
        scratch_->steps.push_back(step_of(change, omits_passing_rows_));
    if (changes.size() == 1)
        scratch_->turns.assign(1, 0);
    else
        scratch_->turns = take_turns<TupleAddress>(scratch_->steps);
    std::size_t latest = 0;
    for (const std::size_t i : scratch_->turns) {
        latest = std::max(latest, i);
        place(changes[i], changes[latest]);
    }
    changes.clear();
}

void ChangeOrder::place_all() {
    std::vector<KeyChange>& changes = scratch_->changes;
    bool is_too_common = false;
    while (const std::optional<std::string_view> record = by_key_.next()) {
        const std::string_view key = record->substr(0, record->size() - sizeof(KeyChange));
        if (key != scratch_->key) {
            place_changes_of_key();
            scratch_->key = key;
            is_too_common = false;
        }
        changes.push_back(from_bytes<KeyChange>(record->data() + key.size()));
        is_too_common |= is_too_common_for_turns(changes.size(), has_constraint_);
        if (is_too_common) {
            for (const KeyChange& change : changes)
                place(change, change);
            changes.clear();
        }
    }
    place_changes_of_key();
}

std::optional<ChangeLog::Range> ChangeOrder::next() {
    if (!std::exchange(is_placed_, true))
        place_all();
    const std::optional<std::string_view> record = by_place_.next();
    if (!record)
        return std::nullopt;
    return from_bytes<ChangeLog::Range>(record->data() + record->size() - sizeof(ChangeLog::Range));
}

} // namespace outbox
