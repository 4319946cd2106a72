#pragma once

#include "cli/apply/node.hpp"

// The "definition" of a Dataphos business object, which gives a group's message its shape.
namespace outbox::cli {

// A column of the query, or a section: an object of further elements.
struct Element {
    Text name;
    std::vector<Element> members; // a column has none
    bool is_array = false;        // has a value for each row

    bool is_section() const { return !members.empty(); }
};

// From the settings "definition" and "arrayElements".
std::vector<Element> read_definition(const Node& business_object);

} // namespace outbox::cli
