#include "sender/body/encryptor.hpp"

#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/sha.h>

#include "common/ascii.hpp"
#include "common/error.hpp"
#include "common/fields.hpp"
#include "common/text.hpp"
#include "sender/body/byte_text.hpp"
#include "sender/config/encryption_keys.hpp"

namespace outbox {
namespace {

constexpr int tag_bytes = 16;
constexpr std::string_view key_header = "encryption-key-id";
constexpr std::string_view type_header = "encryption-content-type";

void require(bool succeeded) {
    if (!succeeded)
        throw Error(sqlstate::system_error, "OpenSSL could not encrypt with AES-256-GCM");
}

std::string keyed_hash(std::string_view key, std::string_view text) {
    std::string digest(SHA256_DIGEST_LENGTH, '\0');
    require(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), as_bytes(text), text.size(),
                 reinterpret_cast<unsigned char*>(digest.data()), nullptr) != nullptr);
    return digest;
}

// HTTP ignores case, and some gateways read "_" as "-".
bool is_reserved(std::string_view name) {
    const auto folded = [](char byte) { return byte == '_' ? '-' : ascii::to_lower(byte); };
    return std::ranges::equal(name, key_header, {}, folded) ||
           std::ranges::equal(name, type_header, {}, folded);
}

} // namespace

Encryptor::Encryptor(std::string_view sink_kind, std::string key_id, Secret key)
    : sink_(find_sink_traits(sink_kind)), key_id_(std::move(key_id)), key_(std::move(key)),
      cipher_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free) {
    require(cipher_ != nullptr);
}

void Encryptor::load_key() {
    const std::string& text = key_.value();
    if (text == loaded_text_ && !text.empty())
        return;
    loaded_text_.clear();
    const std::string key = decode_encryption_key(key_id_, text);
    require(EVP_EncryptInit_ex(cipher_.get(), EVP_aes_256_gcm(), nullptr, as_bytes(key), nullptr) == 1);
    id_key_ = keyed_hash(key, "pg_outbox deduplication id");
    loaded_text_ = text;
}

void Encryptor::encrypt(Message& message) {
    add_headers(message);
    // A tombstone has nothing to hide, and compaction must still recognise it.
    if (!message.body)
        return;
    if (sink_.drops_repeats && !is_uuid(message.id))
        message.id = lasting_id(message);
    message.body = seal(*message.body);
    message.content_type = "application/octet-stream";
    if (!sink_.carries_bytes) {
        text_.clear();
        write_base64(text_, *message.body);
        message.body = text_.view();
    }
}

void Encryptor::add_headers(Message& message) {
    renamed_.clear();
    for (Header& header : message.headers)
        if (is_reserved(header.name))
            header.name = renamed_.emplace_back("header-" + std::string(header.name));
    if (!message.body)
        return;
    // First, because SQS has room for only so many.
    message.headers.insert(message.headers.begin(), {key_header, key_id_});
    // The protocol's own field now describes the ciphertext.
    if (sink_.carries_content_type)
        message.headers.push_back({type_header, message.content_type});
}

std::string_view Encryptor::seal(std::string_view plain) {
    const std::string_view nonce = next_nonce();
    sealed_.clear();
    sealed_.append(nonce);
    auto* out = reinterpret_cast<unsigned char*>(sealed_.room(plain.size() + tag_bytes));
    int written = 0;
    require(!loaded_text_.empty() &&
            EVP_EncryptInit_ex(cipher_.get(), nullptr, nullptr, nullptr, as_bytes(nonce)) == 1 &&
            EVP_EncryptUpdate(cipher_.get(), out, &written, as_bytes(plain),
                              static_cast<int>(plain.size())) == 1 &&
            EVP_EncryptFinal_ex(cipher_.get(), out + plain.size(), &written) == 1 &&
            EVP_CIPHER_CTX_ctrl(cipher_.get(), EVP_CTRL_GCM_GET_TAG, tag_bytes, out + plain.size()) == 1);
    sealed_.advance(plain.size() + tag_bytes);
    return sealed_.view();
}

std::string_view Encryptor::next_nonce() {
    if (random_left_ == 0) {
        require(RAND_bytes(reinterpret_cast<unsigned char*>(random_.data()),
                           static_cast<int>(random_.size())) == 1);
        random_left_ = random_.size();
    }
    random_left_ -= nonce_bytes;
    return {random_.data() + random_left_, nonce_bytes};
}

// HTTP and SQS tell repeats by the id, which they hash with the body unless it is a UUID. But each copy has
// another ciphertext, and a plain hash of the clear body would let anyone confirm a guess at it.
std::string_view Encryptor::lasting_id(const Message& message) {
    id_.clear();
    fields::put(id_, message.topic);
    fields::put(id_, message.id);
    fields::put(id_, message.body);
    const Uuid id = uuid_v5({}, keyed_hash(id_key_, id_.view()));
    id_.clear();
    write_uuid(id_, id);
    return id_.view();
}

} // namespace outbox
