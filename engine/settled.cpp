#include "engine/settled.hpp"

#include <algorithm>
#include <sstream>

#include "common/error.hpp"

namespace outbox {

Settled Settled::parse(std::string_view text) {
    Settled settled;
    std::istringstream words{std::string(text)};
    for (std::string first, last; words >> first;) {
        words >> last;
        const auto from = parse_sequence(first);
        const auto to = parse_sequence(last);
        if (!words || !from || !to)
            throw Error(sqlstate::internal_error, "the stream's stored progress is damaged");
        settled.add(*from, *to);
    }
    return settled;
}

std::string Settled::text() const {
    Buffer out;
    for (const Range& range : ranges_) {
        for (const Position end : {range.first, range.last}) {
            write_sequence(out, end);
            out.append(' ');
        }
    }
    return std::string(out.view());
}

void Settled::add(Position first, Position last) {
    const auto from = std::partition_point(ranges_.begin(), ranges_.end(),
                                           [&](const Range& range) { return range.last < first; });
    const auto to =
        std::partition_point(from, ranges_.end(), [&](const Range& range) { return range.first <= last; });
    if (from != to) {
        first = std::min(first, from->first);
        last = std::max(last, std::prev(to)->last);
    }
    ranges_.insert(ranges_.erase(from, to), {first, last});
}

bool Settled::contains(Position position) const {
    const auto range = std::partition_point(ranges_.begin(), ranges_.end(),
                                            [&](const Range& each) { return each.last < position; });
    return range != ranges_.end() && range->first <= position;
}

} // namespace outbox
