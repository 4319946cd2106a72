#include "cli/commands.hpp"

namespace outbox::cli {

int run_apply(Connector&, const ApplyOptions&) {
    throw std::runtime_error("apply is not implemented yet");
}

} // namespace outbox::cli
