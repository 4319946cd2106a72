#include "sender/sinks/http/webhook_signature.hpp"

#include <algorithm>
#include <array>
#include <sstream>

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include "common/text.hpp"
#include "sender/body/byte_text.hpp"
#include "sender/config/options.hpp"

namespace outbox {
namespace {

Error bad_secret() {
    return invalid_option("signing_secret", "is not \"whsec_\" followed by base64",
                          "Make one with: echo whsec_$(openssl rand -base64 32)");
}

std::string decode_key(std::string_view secret) {
    constexpr std::string_view prefix = "whsec_";
    if (secret.starts_with(prefix))
        secret.remove_prefix(prefix.size());
    const std::optional<std::string> key = from_base64(secret);
    if (!key || key->empty())
        throw bad_secret();
    return *key;
}

} // namespace

std::string webhook_signature(std::string_view secrets, std::string_view id, std::string_view timestamp,
                              std::string_view body) {
    const std::string content = std::string(id).append(".").append(timestamp).append(".").append(body);
    Buffer header;
    std::istringstream words{std::string(secrets)};
    for (std::string secret; words >> secret;) {
        const std::string key = decode_key(secret);
        std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
        if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), as_bytes(content), content.size(),
                 digest.data(), nullptr) == nullptr)
            throw Error(sqlstate::system_error, "could not sign a request");
        header.append(header.empty() ? "v1," : " v1,");
        write_base64(header, {reinterpret_cast<const char*>(digest.data()), digest.size()});
    }
    if (header.empty())
        throw bad_secret();
    return std::string(header.view());
}

} // namespace outbox
