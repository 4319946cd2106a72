#include "bgworker/sender/sinks/webhook_signature.hpp"

#include <algorithm>
#include <array>
#include <sstream>

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include "bgworker/sender/options.hpp"
#include "common/ascii.hpp"
#include "common/text.hpp"

namespace outbox {
namespace {

Error bad_secret() {
    return invalid_option("signing_secret", "is not \"whsec_\" followed by base64",
                          "Make one with: echo whsec_$(openssl rand -base64 32)");
}

const unsigned char* as_bytes(std::string_view text) {
    return reinterpret_cast<const unsigned char*>(text.data());
}

std::string decode_key(std::string_view secret) {
    constexpr std::string_view prefix = "whsec_";
    if (secret.starts_with(prefix))
        secret.remove_prefix(prefix.size());
    secret = secret.substr(0, secret.find_last_not_of('=') + 1);
    const auto is_base64 = [](char byte) {
        return ascii::is_alphanumeric(byte) || byte == '+' || byte == '/';
    };
    if (secret.empty() || secret.size() % 4 == 1 || !std::ranges::all_of(secret, is_base64))
        throw bad_secret();

    std::string padded(secret);
    padded.resize((secret.size() + 3) / 4 * 4, '=');
    std::string key(padded.size(), '\0');
    EVP_DecodeBlock(reinterpret_cast<unsigned char*>(key.data()), as_bytes(padded),
                    static_cast<int>(padded.size()));
    key.resize(secret.size() * 3 / 4);
    return key;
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
