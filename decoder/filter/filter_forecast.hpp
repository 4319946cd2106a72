#pragma once

#include <map>
#include <string>

#include "decoder/filter/filter.hpp"

// What a filter will say, as far as that is known when a stream is declared.
namespace outbox {

// What all events of one outbox and operation have in common.
struct EventOutline {
    Event origin; // op, the source's schema and table, and the type, which is empty if it varies
    // The payload's members, in the database's encoding. Each is a string, number, boolean, other or lacking.
    std::map<std::string, std::string, std::less<>> members;
    bool lacks_other_members = false;
};

struct Forecast {
    Verdict verdict = Verdict::open;
    std::string member; // of the payload, if one is the reason for lacking or unknown
};

Forecast foresee(Filter& filter, const EventOutline& outline);

// Throws Error for a condition that is unknown for every event, such as $.key == 42.
void refuse_undecidable_conditions(const Filter& filter);

} // namespace outbox
