#pragma once

#include <functional>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "decoder/outbox_table.hpp"
#include "decoder/spool.hpp"

namespace outbox {

// A transaction's events, from the first row that arrives at a key which another row may have, until its
// commit. Only then is the order of that key's events known: see key_turns.hpp. They trade places among
// themselves. Every other event keeps its position, which is why it waits here too.
class HeldEvents {
public:
    bool is_empty() const { return spool_.size() == 0; }
    void clear();

    // Each change to a table of register_cdc() is noted before its events are added.
    void note_definition(const OutboxTable& table);
    void note_truncate(const OutboxTable& table);

    // Whether a row has arrived in this table by now. From then on its events are added with their steps.
    // Other tables have no say in that, so the order is the same whichever of them a consumer takes.
    bool follows(const OutboxTable& table, RowStep step);

    void add(const StoredEvent& event);
    void add(const StoredEvent& event, const OutboxTable& table, RowStep step);

    // After the last add(). It can take long, and calls `on_progress` meanwhile.
    void arrange(const std::function<void()>& on_progress);
    // The result lasts until the next call; nullptr after the last.
    const StoredEvent* next();

private:
    // It precedes each event in the spool.
    struct Head {
        std::uint64_t source = 0; // the offset of the event that is sent in this one's place
        std::uint64_t length = 0;
        Position position;
        std::uint64_t change_lsn = 0;
        const std::string* shape = nullptr; // in shapes_
        std::uint64_t key = 0; // a hash of it, its table and its era; 0 for an event that keeps its place
        RowStep step;
        bool has_constraint = false;
    };
    static constexpr std::uint64_t nothing = ~std::uint64_t{0};

    void append(const StoredEvent& event, Head head);
    Head head_at(std::uint64_t offset) const;
    void arrange_key(std::span<const std::uint64_t> offsets, std::span<const RowStep> steps,
                     const std::function<void()>& on_progress);

    Spool spool_;
    std::set<std::string, std::less<>> shapes_; // one is often larger than the rest of its event
    std::unordered_set<Oid> followed_;
    // Rows cannot be followed through a truncate or a change of definition. Neither is allowed while a
    // uniqueness check is pending, so each starts a new era, whose keys are arranged by themselves.
    std::unordered_map<Oid, std::uint64_t> eras_;
    std::unordered_map<Oid, std::uint64_t> definitions_; // by leaf
    bool needs_arranging_ = false;

    std::uint64_t next_ = 0;
    Buffer record_;
    StoredEvent event_;
    RowChange change_;
};

} // namespace outbox
