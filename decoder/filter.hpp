#pragma once

#include <optional>
#include <string>

#include "decoder/event.hpp"
#include "decoder/filter_document.hpp"
#include "pg/memory.hpp"

namespace outbox {

// A jsonpath predicate over {id, type, key, op, headers, payload, source: {schema, table, txId, lsn}}.
class Filter {
public:
    // `text` is in the database's encoding. Throws unless it is a predicate.
    explicit Filter(const std::string& text);

    // Throws BadEvent if the predicate fails, is unknown, or needs too much memory.
    bool keeps(const Event& event);

private:
    std::optional<bool> evaluate(const Event& event);

    std::string path_; // the jsonpath datum
    MemberNames names_;
    pg::Memory memory_{"pg_outbox filter", ALLOCSET_DEFAULT_INITSIZE};
};

} // namespace outbox
