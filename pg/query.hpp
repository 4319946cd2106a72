#pragma once

#include "pg/server.hpp"

#include <concepts>
#include <cstdint>
#include <initializer_list>

// SQL from C++, for configuration and bookkeeping. Values travel as text in the database's encoding.
namespace outbox::pg {

class Value {
public:
    Value(std::nullopt_t) {}
    Value(const char* text) : text_(text) {}
    Value(std::string_view text) : text_(text) {}
    Value(std::string text) : text_(std::move(text)) {}
    Value(const std::optional<std::string_view>& text) : text_(text) {}
    Value(std::optional<std::string> text) : text_(std::move(text)) {}
    template <std::integral Integer>
    Value(Integer number) : text_(std::to_string(number)) {}

    bool is_null() const { return !text_; }
    const std::optional<std::string>& optional() const { return text_; }
    // These read NULL as empty, 0 and false.
    const std::string& text() const;
    std::uint64_t number() const;
    bool flag() const { return text_ == "t"; }

private:
    std::optional<std::string> text_;
};

class Row {
public:
    Row(std::shared_ptr<const std::vector<std::string>> names, std::vector<Value> values)
        : names_(std::move(names)), values_(std::move(values)) {}

    const Value& operator[](std::string_view column) const;
    const Value& first() const { return values_.at(0); }

private:
    std::shared_ptr<const std::vector<std::string>> names_;
    std::vector<Value> values_;
};

// Inside a transaction. Every parameter has the type text, so the statement casts it.
std::vector<Row> query(const char* statement, std::initializer_list<Value> parameters = {});

// The text of an array of numbers.
template <typename Numbers>
std::string array_text(const Numbers& numbers) {
    std::string text = "{";
    for (const auto number : numbers)
        text.append(text.size() > 1 ? "," : "").append(std::to_string(number));
    return text + "}";
}

// A bytea travels as hexadecimal: encode(..., 'hex') and decode(..., 'hex') in the statement.
std::string to_hex(std::string_view bytes);

} // namespace outbox::pg
