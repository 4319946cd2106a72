#include "bgworker/window.hpp"

#include <algorithm>
#include <optional>

namespace outbox {

void Window::push(Entry entry) {
    const std::size_t bytes = entry.frame.size() + entry.event.size();
    entries_.push_back(std::move(entry));
    bytes_ += bytes;
}

const Window::Entry* Window::unanswered(std::uint64_t number) const {
    if (number < first_number_ || number >= next_number())
        return nullptr;
    const Entry& entry = entries_[number - first_number_];
    return entry.answered ? nullptr : &entry;
}

bool Window::is_settled(std::uint64_t number) const {
    if (number <= first_number_ || number >= next_number() || !entries_[number - first_number_].is_tombstone)
        return unanswered(number) == nullptr;
    return unanswered(number) == nullptr && unanswered(number - 1) == nullptr;
}

void Window::answer(std::uint64_t number) {
    if (unanswered(number) == nullptr)
        return;
    Entry& entry = entries_[number - first_number_];
    bytes_ -= entry.frame.size() + entry.event.size();
    entry.answered = true;
    if (number != first_number_) {
        for (std::pmr::string* bytes : {&entry.frame, &entry.event}) {
            bytes->clear();
            bytes->shrink_to_fit();
        }
        return;
    }

    for (; !entries_.empty() && entries_.front().answered; ++first_number_)
        entries_.pop_front();
    for (; !marks_.empty() && marks_.front().next_number <= first_number_; marks_.pop_front())
        settled_ = marks_.front().checkpoint;
}

void Window::mark(Checkpoint checkpoint) {
    if (entries_.empty())
        settled_ = checkpoint;
    else if (!marks_.empty() && marks_.back().next_number == next_number())
        marks_.back().checkpoint = checkpoint;
    else
        marks_.push_back({next_number(), checkpoint});
}

void Window::add_answered(Settled& settled, Position last_read) const {
    // The first run starts at the beginning of time, and takes in the events that needed no sending.
    std::optional<Position> run_start = Position{};
    std::optional<Position> run_end;
    for (std::size_t i = 0; i < entries_.size(); ++i) {
        const Entry& entry = entries_[i];
        if (entry.origin != Origin::wal || (i + 1 < entries_.size() && entries_[i + 1].is_tombstone))
            continue;
        if (is_settled(first_number_ + i)) {
            run_start = run_start.value_or(entry.position);
        } else if (run_start) {
            settled.add(*run_start, {entry.position.lsn, entry.position.ordinal - 1});
            run_start.reset();
        }
        run_end = entry.position;
    }
    if (run_start)
        settled.add(*run_start, std::max(last_read, run_end.value_or(last_read)));
}

} // namespace outbox
