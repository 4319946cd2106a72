// Any bytes are either refused with an Error, or read as values that survive being written again.

#include <cstdlib>

#include "common/error.hpp"
#include "common/frames.hpp"

namespace {

using namespace outbox;

template <typename Value>
Buffer rewrite(std::string_view fields) {
    Value value;
    frames::read(fields, value);
    Buffer bytes;
    frames::write(bytes, value);
    return bytes;
}

template <typename Value>
void exercise(std::string_view fields) {
    Buffer first;
    try {
        first = rewrite<Value>(fields);
    } catch (const Error&) {
        return;
    }
    std::string_view rest = first.view();
    const auto frame = frames::take(rest);
    if (!frame || rewrite<Value>(frame->fields).view() != first.view())
        std::abort();
}

std::optional<frames::Frame> next_frame(std::string_view& input) {
    try {
        return frames::take(input);
    } catch (const Error&) {
        return std::nullopt;
    }
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    std::string_view input(reinterpret_cast<const char*>(data), size);
    while (const auto frame = next_frame(input)) {
        exercise<frames::Configure>(frame->fields);
        exercise<Message>(frame->fields);
        exercise<frames::Delivered>(frame->fields);
        exercise<frames::Rejected>(frame->fields);
        exercise<frames::Description>(frame->fields);
    }
    return 0;
}
