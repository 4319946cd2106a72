// The input is a sink's kind, a line break and its options. Checking them gives a verdict, and nothing worse.

#include <cstdlib>

#include "common/frames.hpp"
#include "common/json/json_text.hpp"
#include "sender/config/check.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    using namespace outbox;
    const std::string_view input(reinterpret_cast<const char*>(data), size);
    const std::size_t line_break = input.find('\n');
    frames::Configure configure;
    configure.kind = input.substr(0, line_break);
    configure.options = input.substr(line_break + 1);

    Buffer bytes;
    frames::write(bytes, configure);
    std::string_view rest = bytes.view();
    const std::string verdict = check_configuration(frames::take(rest).value().fields);
    json::validate(verdict);
    if (!verdict.starts_with(R"({"error":{)") && !verdict.starts_with(R"({"public_options":{)"))
        std::abort();
    return 0;
}
