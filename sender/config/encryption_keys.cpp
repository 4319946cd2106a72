#include "sender/config/encryption_keys.hpp"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "common/ascii.hpp"
#include "common/sink_traits.hpp"
#include "common/spelling.hpp"
#include "common/text.hpp"
#include "sender/body/byte_text.hpp"
#include "sender/config/options.hpp"

namespace outbox {
namespace {

using nlohmann::json;

constexpr const char* option = "encryption_keys";
constexpr std::size_t key_bytes = 32;

// Too short to be a key, which must not be quoted if someone gives it in the place of an id.
bool is_key_id(std::string_view id) {
    constexpr std::size_t longest = 40;
    return !id.empty() && id.size() <= longest && std::ranges::all_of(id, [](char byte) {
        return ascii::is_alphanumeric(byte) || byte == '_' || byte == '.' || byte == '-';
    });
}

void check_ids(const json& keys) {
    if (!keys.is_object())
        return; // Options says what is wrong with it
    for (const auto& key : keys.items())
        if (!is_key_id(key.key()))
            throw invalid_option(option, "has an invalid key id",
                                 R"(Use up to 40 ASCII letters, digits, "_", "." and "-".)");
}

} // namespace

EncryptionKeys::EncryptionKeys(std::string_view kind, std::string_view sink_options)
    : other_options_(sink_options) {
    json options = parse_options(sink_options);
    if (!options.contains(option))
        return;
    const auto carries_headers = [](const SinkTraits& sink) { return sink.carries_headers; };
    if (!carries_headers(find_sink_traits(kind)))
        throw Error(sqlstate::feature_not_supported,
                    "a sink of kind " + in_quotes(kind) + " cannot carry encrypted messages",
                    "It has no header for the key's id. Use a sink of kind " +
                        sink_kinds_with(carries_headers) + ".");
    check_ids(options[option]);
    const Options own(json{{option, options[option]}}.dump(),
                      {{.name = option, .type = OptionType::secret_map}});
    for (auto& [id, key] : own.secret_map(option)) {
        if (key.is_literal())
            decode_encryption_key(id, key.value());
        keys_.emplace(id, key);
    }
    public_json_ = own.public_json();
    options.erase(option);
    other_options_ = options.dump();
}

void EncryptionKeys::show_in(json& public_options) const {
    if (!public_json_.empty())
        public_options.update(json::parse(public_json_));
}

Secret EncryptionKeys::find(std::string_view id) const {
    const auto found = keys_.find(id);
    if (found == keys_.end())
        throw invalid_option(option, "lacks the stream's key", "Add it to the sink.");
    return found->second;
}

std::string decode_encryption_key(std::string_view id, std::string_view text) {
    const std::optional<std::string> key = text.size() == 2 * key_bytes ? parse_hex(text) : from_base64(text);
    if (!key || key->size() != key_bytes)
        throw invalid_option(std::string(option) + "." + std::string(id), "is not 32 bytes in base64 or hex",
                             "Make a key with: openssl rand -base64 32");
    return *key;
}

} // namespace outbox
