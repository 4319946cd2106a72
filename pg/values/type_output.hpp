#pragma once

#include "pg/server.hpp"

namespace outbox::pg {

// A type's output function, run with the server's default settings and in UTC. Plain data.
class TypeOutput {
public:
    TypeOutput() = default;
    TypeOutput(Oid type, MemoryContext memory);

    // In the current memory context.
    const char* text(Datum value);

private:
    const char* text_with_default_styles(Datum value);

    FmgrInfo function_{};
    bool reads_path_or_locale_ = false;
};

} // namespace outbox::pg
