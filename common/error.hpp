#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace outbox {

namespace sqlstate {
inline constexpr const char* feature_not_supported = "0A000";
inline constexpr const char* data_exception = "22000";
inline constexpr const char* invalid_parameter_value = "22023";
inline constexpr const char* insufficient_privilege = "42501";
inline constexpr const char* undefined_object = "42704";
inline constexpr const char* program_limit_exceeded = "54000";
inline constexpr const char* not_in_prerequisite_state = "55000";
inline constexpr const char* query_canceled = "57014";
inline constexpr const char* system_error = "58000";
inline constexpr const char* internal_error = "XX000";
} // namespace sqlstate

// An error for a user to read. pg::entry() turns it into a server error.
class Error : public std::runtime_error {
public:
    Error(const char* code, const std::string& message, std::string hint = {})
        : std::runtime_error(message), code_(code), hint_(std::move(hint)) {}

    const char* code() const { return code_; }
    const std::string& hint() const { return hint_; }

private:
    const char* code_;
    std::string hint_;
};

// One event can never be sent as it is. The message reaches pg_monitor, so it never quotes a payload.
class BadEvent : public Error {
public:
    explicit BadEvent(const std::string& message, const char* code = sqlstate::data_exception,
                      std::string hint = {})
        : Error(code, message, std::move(hint)) {}
};

} // namespace outbox
