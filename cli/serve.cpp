#include "cli/commands.hpp"

namespace outbox::cli {

int run_serve(Connector&, const ServeOptions&) {
    throw std::runtime_error("serve is not implemented yet");
}

} // namespace outbox::cli
