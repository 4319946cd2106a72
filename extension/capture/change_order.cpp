#include "extension/capture/change_order.hpp"

#include <algorithm>
#include <map>

#include "pg/guard.hpp"

extern "C" {
#include "port/pg_bswap.h"
}

namespace outbox {
namespace {

// One key's changes are arranged in memory. Without a constraint, a key with more is taken to be no row's
// own, as with a tenant's id.
constexpr std::size_t most_steps_without_constraint = 65'536;

struct Step {
    KeyChange change;
    std::size_t row = 0; // which of its key's rows made it
};

auto order_of(const KeyChange& change) {
    return std::pair(change.command, change.events.end);
}

// One row, while it has the key.
struct KeyHolder {
    bool came = false;
    bool went = false;
};

// Follows each row from version to version. `steps` are in the order of their commands.
std::vector<KeyHolder> find_holders(std::vector<Step>& steps) {
    std::vector<KeyHolder> holders;
    std::map<TupleAddress, std::size_t> current;
    for (auto& [change, row] : steps) {
        const bool arrives = change.kind == KeyChange::Kind::arrival;
        if (const auto known = arrives ? current.end() : current.find(change.before);
            known != current.end()) {
            row = known->second;
            current.erase(known);
        } else {
            row = holders.size();
            holders.push_back({.came = arrives});
        }
        if (change.kind == KeyChange::Kind::departure)
            holders[row].went = true;
        else
            current[change.after] = row;
    }
    return holders;
}

void take_turns(std::vector<Step>& steps, bool omits_passing_rows) {
    std::ranges::sort(steps, {}, [](const Step& step) { return order_of(step.change); });
    const std::vector<KeyHolder> holders = find_holders(steps);
    if (omits_passing_rows)
        std::erase_if(steps,
                      [&](const Step& step) { return holders[step.row].came && holders[step.row].went; });
    const auto turn = [&](const Step& step) {
        const KeyHolder& holder = holders[step.row];
        return !holder.went ? holders.size() + 1 : holder.came ? step.row + 1 : 0;
    };
    std::ranges::sort(steps, {},
                      [&](const Step& step) { return std::pair(turn(step), order_of(step.change)); });
}

} // namespace

struct ChangeOrder::Scratch {
    Buffer record;
    std::string key;
    std::vector<Step> steps; // of that key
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

void ChangeOrder::place_changes_of_key() {
    std::vector<Step>& steps = scratch_->steps;
    if (steps.size() > 1)
        take_turns(steps, omits_passing_rows_);
    const KeyChange* latest = nullptr;
    for (const Step& step : steps) {
        if (latest == nullptr || order_of(*latest) < order_of(step.change))
            latest = &step.change;
        place(step.change, *latest);
    }
    steps.clear();
}

void ChangeOrder::place_all() {
    std::vector<Step>& steps = scratch_->steps;
    bool is_too_common = false;
    while (const std::optional<std::string_view> record = by_key_.next()) {
        const std::string_view key = record->substr(0, record->size() - sizeof(KeyChange));
        if (key != scratch_->key) {
            place_changes_of_key();
            scratch_->key = key;
            is_too_common = false;
        }
        steps.push_back({from_bytes<KeyChange>(record->data() + key.size())});
        is_too_common |= !has_constraint_ && steps.size() > most_steps_without_constraint;
        if (is_too_common) {
            for (const Step& step : steps)
                place(step.change, step.change);
            steps.clear();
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
