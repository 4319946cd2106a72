#pragma once

#include "cli/apply/plan.hpp"
#include "cli/apply/publisher/publisher_instance.hpp"

namespace outbox::cli {

// Adds the instance's publisher and stream to `plan`. Changes nothing.
void plan_publisher(Connection& connection, const PublisherInstance& instance, const std::string& start,
                    Plan& plan, Warnings& warnings);

} // namespace outbox::cli
