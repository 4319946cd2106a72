#pragma once

#include <string>
#include <string_view>

namespace outbox {

// The webhook-signature header of Standard Webhooks: a signature for each of `secrets`, which are separated
// by white space. Throws Error unless each is base64, with or without the prefix "whsec_".
std::string webhook_signature(std::string_view secrets, std::string_view id, std::string_view timestamp,
                              std::string_view body);

} // namespace outbox
