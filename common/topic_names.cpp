#include "common/topic_names.hpp"

#include <algorithm>

#include "common/ascii.hpp"

namespace outbox {

bool is_topic_name(std::string_view name) {
    constexpr std::size_t longest = 255;
    return !name.empty() && name.size() <= longest && name != "." && name != "..";
}

bool is_kafka_topic_name(std::string_view name) {
    const auto allowed = [](char c) { return ascii::is_alphanumeric(c) || c == '.' || c == '_' || c == '-'; };
    return !name.empty() && name.size() <= longest_kafka_topic && name != "." && name != ".." &&
           std::ranges::all_of(name, allowed);
}

bool is_nakadi_event_type(std::string_view name) {
    constexpr std::size_t longest = 255;
    if (name.empty() || name.size() > longest || !ascii::is_letter(name.front()))
        return false;
    char previous = '\0';
    for (const char byte : name) {
        const bool is_punctuation = byte == '-' || byte == '_' || byte == '.';
        if (!ascii::is_alphanumeric(byte) && (!is_punctuation || previous == '.'))
            return false;
        previous = byte;
    }
    return previous != '.';
}

bool is_sqs_queue_name(std::string_view name) {
    constexpr std::size_t longest = 80;
    constexpr std::string_view fifo = ".fifo";
    const std::string_view stem = name.ends_with(fifo) ? name.substr(0, name.size() - fifo.size()) : name;
    const auto allowed = [](char c) { return ascii::is_alphanumeric(c) || c == '_' || c == '-'; };
    return !stem.empty() && name.size() <= longest && std::ranges::all_of(stem, allowed);
}

} // namespace outbox
