#pragma once

#include <string>
#include <string_view>

#include "common/buffer.hpp"
#include "decoder/event.hpp"

namespace outbox {

// A jsonpath predicate over {id, type, key, op, headers, payload, source: {schema, table, txId, lsn}}.
class Filter {
public:
    // `text` is in the database's encoding. Throws unless it is a predicate.
    explicit Filter(const std::string& text);

    // Throws BadEvent if the predicate fails or is unknown. Leaves scratch memory in the current context.
    bool keeps(const Event& event);

private:
    void write_document(const Event& event);

    std::string path_; // the jsonpath datum
    bool reads_payload_ = true;
    Buffer document_;
    Buffer converted_;
};

} // namespace outbox
