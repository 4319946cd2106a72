#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "sender/clock.hpp"

namespace outbox {

// What stands in for a secret wherever options are shown.
inline constexpr std::string_view secret_mask = "********";

// An option given as a string, as {"file": path} or as {"env": name}. No error quotes its value.
class Secret {
public:
    // Reads nothing yet. Throws Error if `given` has none of the three forms.
    Secret(std::string_view option, const nlohmann::json& given);

    // A file is read again when the last reading is a second old, and loses its byte order mark and final
    // line breaks. Throws Error if the file or variable is missing, unreadable or empty.
    const std::string& value(Instant now = Clock::now());
    // Makes the next value() read again, as after a 401.
    void expire() { read_at_.reset(); }

    bool is_literal() const { return source_ == Source::literal; }

private:
    enum class Source { literal, file, environment };

    std::string read() const;

    std::string option_;
    Source source_ = Source::literal;
    std::string reference_; // the path or the variable's name
    std::string value_;
    std::optional<Instant> read_at_;
};

} // namespace outbox
