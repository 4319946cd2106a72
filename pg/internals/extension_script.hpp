#pragma once

#include "pg/server.hpp"

extern "C" {
#include "commands/extension.h"
}

namespace outbox::pg {

// While an extension's script runs, the server makes each new object a member of the extension, and takes the
// result of each GRANT for the extension's own privileges, which pg_dump leaves out. In this scope it does
// not.
class OutsideScript {
public:
    OutsideScript() = default;
    OutsideScript(const OutsideScript&) = delete;
    OutsideScript& operator=(const OutsideScript&) = delete;
    ~OutsideScript() { creating_extension = was_inside_; }

private:
    bool was_inside_ = std::exchange(creating_extension, false);
};

} // namespace outbox::pg
