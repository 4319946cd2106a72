// The input is a descriptor set's text, a line break and a payload for its message "M". A set is refused with
// an Error, or a payload is rejected or encrypted, and nothing worse happens.

#include <cstdlib>

#include "common/frames.hpp"
#include "common/json/json_text.hpp"
#include "common/text.hpp"
#include "sender/body/body_rewriter.hpp"
#include "sender/body/byte_text.hpp"

namespace {

using namespace outbox;

void check_decoding(std::string_view bytes) {
    Buffer text;
    write_base64(text, bytes);
    if (from_base64(text.view()) != bytes || parse_hex(bytes).value_or("").size() > bytes.size() / 2)
        std::abort();
}

void rewrite(std::string_view descriptor_set, std::string_view payload) {
    static const EncryptionKeys keys("http",
                                     R"({"encryption_keys": {"k": ")" + std::string(64, 'a') + "\"}}");
    Buffer options;
    options.append(R"({"encryption_key": "k", "message": "M", "schema_id": 1, "descriptor_set": )");
    json::write_string(options, descriptor_set);
    options.append('}');
    BodyRewriter rewriter(options.view(), "http", keys);
    rewriter.prepare();

    json::validate(payload); // as the relay has
    Buffer frame;
    frames::write(frame, Message{1, "topic", "key", "id", {}, payload, "application/json"});
    std::string_view bytes = frame.view();
    const BodyRewriter::Result result = rewriter.rewrite(frames::take(bytes).value().fields);
    if (result.rejection ? !result.fields.empty() : result.message.headers.at(0).value != "k")
        std::abort();
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    const std::string_view input(reinterpret_cast<const char*>(data), size);
    const std::size_t line_break = input.find('\n');
    check_decoding(input);
    try {
        rewrite(input.substr(0, line_break), input.substr(line_break + 1));
    } catch (const Error&) {
        return 0;
    }
    return 0;
}
