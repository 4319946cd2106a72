#pragma once

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include <unistd.h>

#include "common/error.hpp"

namespace outbox {

// Owns a file descriptor, or holds a negative number.
class Descriptor {
public:
    explicit Descriptor(int number = -1) : number_(number) {}
    Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
    Descriptor& operator=(Descriptor&& other) noexcept {
        std::swap(number_, other.number_);
        return *this;
    }
    ~Descriptor() {
        if (number_ >= 0)
            close(number_);
    }

    int get() const { return number_; }
    explicit operator bool() const { return number_ >= 0; }

private:
    int number_;
};

// "could not <action>: <what errno says>"
inline Error system_failure(const std::string& action, int number = errno) {
    return {sqlstate::system_error, "could not " + action + ": " + std::generic_category().message(number)};
}

} // namespace outbox
