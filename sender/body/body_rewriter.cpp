#include "sender/body/body_rewriter.hpp"

#include "common/frames.hpp"
#include "common/json/json_text.hpp"

namespace outbox {
namespace {

Options read_options(std::string_view body_options) {
    return {body_options,
            {{.name = "message"},
             {.name = "descriptor_set"},
             {.name = "schema_id", .type = OptionType::integer, .least = 1},
             {.name = "ignore_unknown_fields", .type = OptionType::boolean},
             {.name = "columns"}, // only for a check: a JSON array of the members that payloads will have
             {.name = "encryption_key"}}};
}

} // namespace

BodyRewriter::BodyRewriter(std::string_view body_options, std::string_view sink_kind,
                           const EncryptionKeys& keys) {
    const Options options = read_options(body_options);
    if (options.has("message"))
        converter_.emplace(options);
    if (options.has("encryption_key")) {
        const std::string id = options.text("encryption_key");
        encryptor_.emplace(sink_kind, id, keys.find(id));
    }
}

void BodyRewriter::check(std::string_view body_options) {
    const Options options = read_options(body_options);
    if (!options.has("message"))
        return;
    const ProtobufConverter converter(options);
    const std::string columns = options.text("columns", "[]");
    json::validate(columns);
    json::Elements names(columns);
    while (const std::optional<std::string_view> name = names.next())
        if (name->starts_with('"'))
            converter.require_field(json::unescaped(*name));
}

void BodyRewriter::prepare() {
    if (encryptor_)
        encryptor_->load_key();
}

BodyRewriter::Result BodyRewriter::rewrite(std::string_view fields) {
    frames::read(fields, message_);
    try {
        // A dead letter is often one because it does not fit, so it stays JSON.
        if (converter_ && message_.body && !message_.is_dead_letter)
            if (std::optional<Outcome> rejection = converter_->convert(message_))
                return {message_, std::move(rejection), {}};
        if (encryptor_)
            encryptor_->encrypt(message_);
        frame_.clear();
        frames::write(frame_, message_);
    } catch (const BadEvent& too_large) {
        return {message_, Outcome::rejected(too_large.what()), {}};
    }
    std::string_view bytes = frame_.view();
    return {message_, std::nullopt, frames::take(bytes).value().fields};
}

} // namespace outbox
