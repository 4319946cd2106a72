#include "engine/formats/router/routed_row.hpp"

#include <utility>

#include "common/error.hpp"
#include "common/json/json_text.hpp"
#include "common/spelling.hpp"
#include "common/text.hpp"

namespace outbox::formats {
namespace {

using debezium::Decimals;

// The value is not quoted, because pg_monitor may read this.
BadEvent unfit(const debezium::Field& field, std::string_view expected) {
    return BadEvent("column " + in_quotes(field.column.name) + " does not hold " + std::string(expected));
}

} // namespace

RoutedRow::RoutedRow(std::string topic_prefix) {
    settings_.topic_prefix = std::move(topic_prefix);
    settings_.has_key_schema = settings_.has_value_schema = false;
}

void RoutedRow::start(const Event& event) {
    is_truncate_ = event.op == Op::truncate;
    const RowChange* change = is_truncate_ ? nullptr : event.change;
    std::string_view values;
    if (change != nullptr) {
        const bool payload_is_row = event.payload_kind == PayloadKind::json && json::is_object(event.payload);
        values = change->row.values.empty() && payload_is_row ? event.payload : change->row.values;
    }
    const bool has_row = !values.empty();
    is_business_row_ = has_row && RowShape::role_of(change->shape) != RowShape::Role::outbox;
    values_.start(values);
    exact_.start(has_row ? change->row.exact : "");
    table_ = &table_of(event, has_row ? change->shape : "");
}

const debezium::Table& RoutedRow::table_of(const Event& event, std::string_view shape) {
    signature_.assign(event.source.schema).append(1, '\0');
    signature_.append(event.source.table).append(1, '\0').append(shape);
    if (const auto found = tables_.find(signature_); found != tables_.end())
        return found->second;

    // Old definitions would pile up.
    constexpr std::size_t most_cached = 4096;
    if (tables_.size() >= most_cached)
        tables_.clear();
    RowShape row = shape.empty() ? RowShape() : RowShape::parse(shape);
    if (shape.empty() || is_business_row_) {
        // A business row gives only its columns. The name and the key remain the event's.
        row.schema = event.source.schema;
        row.table = event.source.table;
        row.key.clear();
    }
    return tables_.try_emplace(signature_, std::move(row), event.source.database, settings_).first->second;
}

const RoutedRow::Field* RoutedRow::find(const ColumnChoice& choice) {
    // The default names are those of an outbox's columns.
    if (choice.name.empty() || (is_business_row_ && !choice.is_required))
        return nullptr;
    return find(choice.name, choice.is_required);
}

const RoutedRow::Field* RoutedRow::find(std::string_view name, bool is_required) {
    const auto field = std::ranges::find(
        table_->fields, name, [](const Field& each) { return std::string_view(each.column.name); });
    const bool is_column = field != table_->fields.end();
    if (is_column && (!is_business_row_ || values_.find(field->label)))
        return &*field;
    if (!is_required || is_truncate_)
        return nullptr;
    if (is_column && table_->shape.role == RowShape::Role::cdc)
        throw BadEvent("the WAL lacks column " + in_quotes(name) +
                       ", which the stream's options name: set the table's REPLICA IDENTITY FULL");
    throw BadEvent("the event's row has no column " + in_quotes(name) + ", which the stream's options name");
}

void RoutedRow::write_json(const Field& field, Buffer& value, Buffer* schema, Decimals decimals) {
    const std::optional<std::string_view> exact = exact_.find(field.label);
    const std::optional<std::string_view> given = exact ? exact : values_.find(field.label);
    if (!given)
        throw BadEvent("column " + in_quotes(field.column.name) +
                       " is the payload, or the WAL lacks its value, so it cannot be routed by or placed");
    const auto write = exact ? debezium::write_exact_value : debezium::write_value;
    const std::size_t start = value.size();
    const ColumnShape* column = &field.column;
    // Debezium would send null for a value that does not fit. Here the schema of this one message gives way.
    ColumnShape looser;
    if (*given == "null") {
        value.append("null");
    } else {
        while (!write(value, *column, *given, decimals)) {
            value.truncate(start);
            if (std::exchange(column, &looser) != &looser)
                looser = field.column;
            debezium::loosen(looser, false);
        }
    }
    if (schema != nullptr)
        open_column_schema(*schema, *column);
}

std::optional<std::string_view> RoutedRow::text(const Field& field, Buffer& text) {
    scratch_.clear();
    write_json(field, scratch_, nullptr, Decimals::header);
    if (scratch_.view() == "null")
        return std::nullopt;
    text.clear();
    if (scratch_.view().front() == '"')
        json::write_unescaped(text, scratch_.view());
    else
        text.append(scratch_.view());
    return text.view();
}

std::optional<std::int32_t> RoutedRow::int32(const Field& field) {
    const std::string_view value = values_.find(field.label).value_or("");
    const std::optional<std::int32_t> number = parse_number<std::int32_t>(value);
    if (!number && value != "null")
        throw unfit(field, "a 32-bit integer");
    return number;
}

std::optional<std::int64_t> RoutedRow::milliseconds(const Field& field) {
    std::string_view value = values_.find(field.label).value_or("");
    if (value == "null")
        return std::nullopt;
    const ColumnKind kind = field.column.kind;
    const bool is_time =
        (kind == ColumnKind::timestamp || kind == ColumnKind::timestamptz) && value.starts_with('"');
    if (is_time) {
        // A timestamptz is written in UTC, so without its offset it is a timestamp.
        ColumnShape in_microseconds;
        in_microseconds.kind = ColumnKind::timestamp;
        const std::string_view local = value.substr(1, value.find_first_of("+\"", 1) - 1);
        scratch_.clear();
        const bool fits =
            !local.ends_with("infinity") && debezium::write_temporal(scratch_, in_microseconds, local);
        value = fits ? scratch_.view() : "";
    }
    const std::optional<std::int64_t> number = parse_number<std::int64_t>(value);
    if (!number || (!is_time && kind != ColumnKind::int64))
        throw unfit(field, "a finite timestamp, or a bigint of milliseconds");
    return is_time ? *number / 1000 : *number;
}

void open_column_schema(Buffer& out, ColumnShape column) {
    constexpr std::string_view ending = R"(,"field":""})";
    column.name.clear();
    debezium::write_field_schema(out, column, Decimals::precise);
    out.truncate(out.size() - ending.size());
}

} // namespace outbox::formats
