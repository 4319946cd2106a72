#include "sender/config/secret.hpp"

#include <array>
#include <cstdlib>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <sys/stat.h>

#include "common/limits.hpp"
#include "common/spelling.hpp"
#include "sender/descriptor.hpp"

namespace outbox {
namespace {

constexpr std::chrono::seconds freshness{1};
constexpr std::size_t largest_file = limits::mebibyte;

std::string read_file(const std::string& path, const std::string& named) {
    // Opening a FIFO must not wait for a writer.
    const Descriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
    struct stat status {};
    if (!file || fstat(file.get(), &status) != 0)
        throw system_failure("open " + named);
    if (!S_ISREG(status.st_mode))
        throw Error(sqlstate::system_error, named + " is not a regular file");

    std::string text;
    std::array<char, 4096> chunk{};
    while (const ssize_t count = read(file.get(), chunk.data(), chunk.size())) {
        if (count < 0)
            throw system_failure("read " + named);
        text.append(chunk.data(), static_cast<std::size_t>(count));
        if (text.size() > largest_file)
            throw Error(sqlstate::program_limit_exceeded, named + " is larger than 1 MB");
    }
    return text;
}

std::string_view without_editor_marks(std::string_view text) {
    constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
    if (text.starts_with(byte_order_mark))
        text.remove_prefix(byte_order_mark.size());
    return text.substr(0, text.find_last_not_of("\r\n") + 1);
}

bool has_zero_byte(std::string_view text) {
    return text.find('\0') != std::string_view::npos;
}

Error malformed(std::string_view option, const std::string& problem) {
    return {sqlstate::invalid_parameter_value, "option " + in_quotes(option) + " " + problem,
            R"(Give a string, {"file": "/absolute/path"} or {"env": "NAME"}.)"};
}

} // namespace

Secret::Secret(std::string_view option, const nlohmann::json& given) : option_(option) {
    if (given.is_string()) {
        value_ = given.get<std::string>();
    } else if (given.is_object() && given.size() == 1 && given.front().is_string() &&
               (given.contains("file") || given.contains("env"))) {
        source_ = given.contains("file") ? Source::file : Source::environment;
        reference_ = given.front().get<std::string>();
    } else {
        throw malformed(option, "is neither a string nor a reference to a secret");
    }

    if (has_zero_byte(value_) || has_zero_byte(reference_))
        throw malformed(option, "contains a zero byte");
    if (source_ == Source::file && !reference_.starts_with('/'))
        throw malformed(option, "names a file whose path is not absolute");
    if (source_ == Source::environment && (reference_.empty() || reference_.find('=') != std::string::npos))
        throw malformed(option, "does not name an environment variable");
}

const std::string& Secret::value(Instant now) {
    if (!is_literal() && (!read_at_ || now - *read_at_ >= freshness)) {
        value_ = read();
        read_at_ = now;
    }
    return value_;
}

std::string Secret::read() const {
    const std::string named = (source_ == Source::file ? "file " : "environment variable ") +
                              in_quotes(reference_) + " of option " + in_quotes(option_);
    std::string text;
    if (source_ == Source::file)
        text = read_file(reference_, named);
    else if (const char* variable = std::getenv(reference_.c_str()))
        text = variable;
    else
        throw Error(sqlstate::undefined_object, named + " is not set in the server's environment");

    const std::string_view value = without_editor_marks(text);
    if (value.empty())
        throw Error(sqlstate::data_exception, named + " is empty");
    if (has_zero_byte(value))
        throw Error(sqlstate::data_exception, named + " contains a zero byte");
    return std::string(value);
}

} // namespace outbox
