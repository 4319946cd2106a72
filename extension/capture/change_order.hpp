#pragma once

#include "extension/change_log.hpp"
#include "extension/record_sorter.hpp"

// Puts the changes of one capture in an order in which a consumer can apply them by key.
//
// They are sorted by the command that made them, which is the true order for any one row. That is not enough
// where a key passes from row to row: "UPDATE t SET id = id + 1" gives key 2 to one row before it takes it
// from the other, and a BEFORE trigger's later command frees a key for the statement that fired it. So the
// rows of a key take turns (common/key_turns.hpp). A change that is ahead of its turn moves back, and no
// other change moves.
namespace outbox {

// One version of a row: an update makes a new one.
struct TupleAddress {
    Oid relfilenode;
    std::uint32_t block;
    std::uint32_t offset;

    auto operator<=>(const TupleAddress&) const = default;
};

// What one row did with one key. An update of the key is a departure and an arrival.
struct KeyChange {
    enum class Kind : std::uint32_t { arrival, update, departure };

    ChangeLog::Range events; // a change that reached the capture later has a later end
    CommandId command;
    Kind kind;
    TupleAddress before;
    TupleAddress after;
};

// Plain data that lives in the current memory context, used inside pg::call().
class ChangeOrder {
public:
    // Under a deferrable constraint, a row that came and went may have shared its key with one that never
    // changed. Its delete would take that row from consumers, so `omits_passing_rows` leaves it out.
    // Without a constraint, the rows of a key with very many changes take no turns.
    ChangeOrder(bool has_constraint, bool omits_passing_rows);

    // A change with an empty key shares it with no other.
    void add(std::string_view key, const KeyChange& change);
    // After a TRUNCATE: the changes that follow share no key with the earlier ones.
    void forget_keys() { ++era_; }
    // Ends the adding, and gives the events of each change in turn.
    std::optional<ChangeLog::Range> next();

private:
    struct Scratch;

    void place(const KeyChange& change, const KeyChange& at);
    void place_changes_of_key();
    void place_all();

    bool has_constraint_;
    bool omits_passing_rows_;
    bool is_placed_ = false;
    std::uint32_t era_ = 0;
    std::uint64_t placed_ = 0;
    RecordSorter by_key_;
    RecordSorter by_place_;
    Scratch* scratch_;
};

} // namespace outbox
