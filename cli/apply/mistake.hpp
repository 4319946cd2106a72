#pragma once

#include <string>
#include <vector>

#include "cli/connection.hpp"
#include "common/error.hpp"

namespace outbox::cli {

// What is wrong with a manifest. Lines start at 1, and 0 is the file as a whole.
class Mistake : public Error {
public:
    Mistake(int at, const std::string& message, std::string hint = {})
        : Error(sqlstate::invalid_parameter_value, message, std::move(hint)), line(at) {}
    Mistake(int at, const Error& error) : Mistake(at, error.what(), error.hint()) {}
    Mistake(int at, const ServerError& error)
        : Mistake(at, error.what() + (error.detail.empty() ? "" : "\n" + error.detail), error.hint) {}

    int line;
};

// Blames `line` for what the server refuses.
template <typename Action>
auto at_line(int line, Action action) {
    try {
        return action();
    } catch (const ConnectionError&) {
        throw;
    } catch (const ServerError& error) {
        throw Mistake(line, error);
    }
}

struct Warning {
    int line;
    std::string message;
};
using Warnings = std::vector<Warning>;

// A value, and where the manifest gives it. The line is 0 if it does not.
struct Text {
    std::string value;
    int line = 0;

    explicit operator bool() const { return line != 0; }
};

} // namespace outbox::cli
