#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/event.hpp"

namespace outbox {

// Positions whose events need no more sending. A slot only remembers whole transactions, and only up
// to the first unanswered event; this is the rest, which keeps a restart from repeating anything.
class Settled {
public:
    static Settled parse(std::string_view text);
    std::string text() const;

    // Both ends are included.
    void add(Position first, Position last);
    bool contains(Position position) const;

private:
    struct Range {
        Position first;
        Position last;
    };

    std::vector<Range> ranges_; // sorted and disjoint
};

} // namespace outbox
