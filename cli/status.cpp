#include "cli/commands.hpp"

namespace outbox::cli {

int run_status(Connector&, const StatusOptions&) {
    throw std::runtime_error("status is not implemented yet");
}

} // namespace outbox::cli
