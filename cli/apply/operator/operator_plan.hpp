#pragma once

#include "cli/apply/operator/operator_streams.hpp"
#include "cli/apply/plan.hpp"
#include "cli/commands.hpp"

namespace outbox::cli {

// Finds the stream's outboxes, and adds it and their registrations to `plan`. Changes nothing.
void plan_operator_stream(Connector& connector, Connection& connection, const OperatorStream& stream,
                          const ApplyOptions& options, Plan& plan);

} // namespace outbox::cli
