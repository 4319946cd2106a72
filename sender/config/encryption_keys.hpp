#pragma once

#include <map>
#include <string>
#include <string_view>

#include "sender/config/secret.hpp"

namespace outbox {

// The option "encryption_keys", which sinks of several kinds share, and none of them sees.
class EncryptionKeys {
public:
    // Throws Error if the option is malformed, or a sink of this kind cannot carry encrypted messages.
    EncryptionKeys(std::string_view kind, std::string_view sink_options);

    // The sink's options without the keys.
    const std::string& other_options() const { return other_options_; }
    // Adds the keys, masked, to the public form of the other options.
    void show_in(nlohmann::json& public_options) const;

    // Throws Error if there is no such key.
    Secret find(std::string_view id) const;

private:
    std::string other_options_;
    std::string public_json_;
    std::map<std::string, Secret, std::less<>> keys_;
};

// The 32 bytes that a key's text stands for. Throws Error, which does not quote it.
std::string decode_encryption_key(std::string_view id, std::string_view text);

} // namespace outbox
