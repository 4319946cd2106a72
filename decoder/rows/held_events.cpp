#include "decoder/rows/held_events.hpp"

#include <cstddef>

#include "decoder/rows/fingerprint.hpp"
#include "decoder/rows/sorted_pairs.hpp"

namespace outbox {
namespace {

// Where rows can share a key. A constraint includes the partition key, so it never spans partitions.
Oid scope_of(const OutboxTable& table) {
    return table.layout && table.layout->key_check == KeyCheck::deferrable ? table.leaf : table.outbox;
}

} // namespace

void HeldEvents::clear() {
    if (is_empty() && definitions_.empty() && eras_.empty())
        return;
    spool_.clear();
    shapes_.clear();
    followed_.clear();
    eras_.clear();
    definitions_.clear();
    needs_arranging_ = false;
    next_ = 0;
    record_.clear();
}

void HeldEvents::note_definition(const OutboxTable& table) {
    const std::uint64_t definition = table.layout ? table.layout->definition : 0;
    std::uint64_t& known = definitions_.try_emplace(table.leaf, definition).first->second;
    if (std::exchange(known, definition) != definition)
        note_truncate(table);
}

void HeldEvents::note_truncate(const OutboxTable& table) {
    ++eras_[table.leaf];
    ++eras_[table.outbox];
}

bool HeldEvents::follows(const OutboxTable& table, RowStep step) {
    if (step.before == 0)
        followed_.insert(scope_of(table));
    return followed_.contains(scope_of(table));
}

void HeldEvents::add(const StoredEvent& event) {
    append(event, {});
}

void HeldEvents::add(const StoredEvent& event, const OutboxTable& table, RowStep step) {
    const Oid scope = scope_of(table);
    Head head;
    head.key = Fingerprint().add(scope).add(eras_[scope]).add(event.key.value_or("")).value();
    head.step = step;
    head.has_constraint = table.layout && table.layout->key_check == KeyCheck::deferrable;
    needs_arranging_ |= step.after == 0;
    append(event, head);
}

void HeldEvents::append(const StoredEvent& event, Head head) {
    StoredEvent written = event;
    RowChange change;
    if (event.change != nullptr) {
        change = *event.change;
        const std::string_view shape = std::exchange(change.shape, {});
        const auto known = shapes_.find(shape);
        head.shape = known != shapes_.end() ? &*known : &*shapes_.emplace(shape).first;
        written.change = &change;
    }
    const auto write_record = [&](std::string_view defect) {
        record_.clear();
        record_.room(sizeof head);
        record_.advance(sizeof head);
        write(record_, written);
        fields::put(record_, defect);
    };
    try {
        write_record(event.defect);
    } catch (const BadEvent& too_large) {
        written.change = nullptr;
        written.headers = written.payload = {};
        written.payload_is_checked = false;
        write_record(too_large.what());
    }
    head.source = spool_.size();
    head.length = record_.size() - sizeof head;
    head.position = event.position;
    head.change_lsn = change.lsn;
    std::memcpy(record_.data(), &head, sizeof head);
    spool_.append(record_.view());
}

HeldEvents::Head HeldEvents::head_at(std::uint64_t offset) const {
    Head head;
    spool_.read(offset, &head, sizeof head);
    return head;
}

void HeldEvents::arrange(const std::function<void()>& on_progress) {
    if (!needs_arranging_)
        return;
    SortedPairs places;
    for (std::uint64_t offset = 0; offset < spool_.size(); on_progress()) {
        const Head head = head_at(offset);
        if (head.key != 0)
            places.add({head.key, offset});
        offset += sizeof head + head.length;
    }

    for (std::optional<SortedPairs::Pair> place = places.next(); place;) {
        const std::uint64_t key = place->front();
        std::vector<std::uint64_t> offsets;
        std::vector<RowStep> steps;
        bool is_too_common = false;
        for (; place && place->front() == key; place = places.next()) {
            on_progress();
            if (is_too_common)
                continue;
            const Head head = head_at(place->back());
            offsets.push_back(place->back());
            steps.push_back(head.step);
            is_too_common = is_too_common_for_turns(steps.size(), head.has_constraint);
        }
        if (steps.size() > 1 && !is_too_common)
            arrange_key(offsets, steps, on_progress);
    }
}

void HeldEvents::arrange_key(std::span<const std::uint64_t> offsets, std::span<const RowStep> steps,
                             const std::function<void()>& on_progress) {
    const std::vector<std::size_t> order = take_turns(steps);
    std::vector<bool> is_sent(steps.size());
    for (const std::size_t i : order)
        is_sent[i] = true;
    auto next_sent = order.begin();
    for (std::size_t i = 0; i < offsets.size(); ++i) {
        on_progress();
        const std::uint64_t source = is_sent[i] ? offsets[*next_sent++] : nothing;
        if (source != offsets[i])
            spool_.overwrite(offsets[i] + offsetof(Head, source), &source, sizeof source);
    }
}

const StoredEvent* HeldEvents::next() {
    while (next_ < spool_.size()) {
        const std::uint64_t offset = next_;
        const Head place = head_at(offset);
        next_ += sizeof place + place.length;
        if (place.source == nothing)
            continue;
        const Head source = place.source == offset ? place : head_at(place.source);
        record_.clear();
        spool_.read(place.source + sizeof place, record_.room(source.length), source.length);
        record_.advance(source.length);

        fields::Reader in(record_.view());
        read(in, event_, change_);
        event_.defect = in.text();
        event_.position = place.position;
        change_.lsn = place.change_lsn;
        if (source.shape != nullptr)
            change_.shape = *source.shape;
        return &event_;
    }
    return nullptr;
}

} // namespace outbox
