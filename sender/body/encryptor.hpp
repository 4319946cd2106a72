#pragma once

#include <array>
#include <deque>
#include <memory>
#include <string>

#include <openssl/evp.h>

#include "common/buffer.hpp"
#include "common/message.hpp"
#include "common/sink_traits.hpp"
#include "sender/config/secret.hpp"

namespace outbox {

// Replaces a body with a random nonce, its AES-256-GCM ciphertext and the tag, and names the key in a header.
class Encryptor {
public:
    Encryptor(std::string_view sink_kind, std::string key_id, Secret key);

    // Must have succeeded before encrypt(). Throws Error if the key is missing or malformed now.
    void load_key();
    // What the message then views lasts until the next call.
    void encrypt(Message& message);

private:
    static constexpr std::size_t nonce_bytes = 12;

    std::string_view seal(std::string_view plain);
    std::string_view next_nonce();
    std::string_view lasting_id(const Message& message);
    void add_headers(Message& message);

    const SinkTraits& sink_;
    std::string key_id_;
    Secret key_;
    std::string loaded_text_;
    std::string id_key_;
    std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> cipher_;
    // Asking OpenSSL for each nonce would cost more than encrypting a small message.
    std::array<char, 256 * nonce_bytes> random_{};
    std::size_t random_left_ = 0;
    Buffer sealed_;
    Buffer text_;
    Buffer id_;
    std::deque<std::string> renamed_;
};

} // namespace outbox
