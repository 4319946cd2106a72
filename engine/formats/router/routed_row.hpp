#pragma once

#include <map>

#include "engine/formats/debezium/debezium_parts.hpp"
#include "engine/formats/debezium/debezium_table.hpp"
#include "engine/formats/router/router_options.hpp"

namespace outbox::formats {

// The columns of the row behind an event, with the values and schemas that Debezium gives them. That is the
// outbox's own row, or for a capture or a CDC table the business row in the payload. An event that comes
// without a row has no columns.
class RoutedRow {
public:
    using Field = debezium::Field;

    explicit RoutedRow(std::string topic_prefix);

    void start(const Event& event);
    const debezium::Table& table() const { return *table_; }
    // nullptr if there is none. Throws BadEvent if there must be one, which a truncate never needs.
    const Field* find(const ColumnChoice& choice);
    const Field* find(std::string_view name, bool is_required);

    // Appends the JSON value, and to `schema`, if given, the column's schema without its closing brace.
    void write_json(const Field& field, Buffer& value, Buffer* schema,
                    debezium::Decimals decimals = debezium::Decimals::precise);
    // As in a header. It views `text`, and is nothing for NULL.
    std::optional<std::string_view> text(const Field& field, Buffer& text);
    // These throw BadEvent for a column of another type.
    std::optional<std::int32_t> int32(const Field& field);
    std::optional<std::int64_t> milliseconds(const Field& field);

private:
    const debezium::Table& table_of(const Event& event, std::string_view shape);

    debezium::Settings settings_;
    std::map<std::string, debezium::Table, std::less<>> tables_; // by signature
    std::string signature_;
    bool is_business_row_ = false;
    bool is_truncate_ = false;
    const debezium::Table* table_ = nullptr;
    debezium::Lookup values_;
    debezium::Lookup exact_;
    Buffer scratch_;
};

// Without its closing brace.
void open_column_schema(Buffer& out, ColumnShape column);

} // namespace outbox::formats
