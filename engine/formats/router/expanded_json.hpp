#pragma once

#include <string_view>

#include "common/buffer.hpp"

// A payload as Debezium's outbox router expands it: it infers a Kafka Connect schema, and writes what fits.
namespace outbox::formats {

struct ExpansionRules {
    bool keeps_nulls = false;
    bool keeps_empty_arrays = false;
};

// Appends to `value`, and to `schema`, if given, that of a struct `name` without its closing brace. Where
// Debezium gives up and sends a string, it appends nothing and returns false. `payload` is valid JSON.
bool write_expanded(std::string_view payload, ExpansionRules rules, Buffer& value, Buffer* schema,
                    std::string_view name);

} // namespace outbox::formats
