// A column's field in a Kafka Connect schema.
#include <limits>

#include "common/json/json_text.hpp"
#include "common/text.hpp"
#include "engine/formats/debezium/debezium_values.hpp"

namespace outbox::formats::debezium {
namespace {

using Kind = ColumnKind;

// The members of a schema that come before "optional", and those that come after it.
struct Schema {
    std::string type;
    std::string identity = {};
};

std::string plain(std::string_view type) {
    return R"("type":")" + std::string(type) + '"';
}

std::string field(std::string_view type, std::string_view name, bool is_optional = false) {
    return '{' + plain(type) + R"(,"optional":)" + (is_optional ? "true" : "false") + R"(,"field":")" +
           std::string(name) + "\"}";
}

std::string identity(std::string_view name, std::string_view version = "1") {
    return R"(,"name":"io.debezium.)" + std::string(name) + R"(","version":)" + std::string(version);
}

Schema named(std::string_view type, std::string_view name, const std::string& parameters = "") {
    return {plain(type),
            identity(name) + (parameters.empty() ? "" : R"(,"parameters":{)" + parameters + '}')};
}

Schema structure(const std::string& fields, std::string_view name, std::string_view doc,
                 std::string_view version = "1") {
    return {plain("struct") + R"(,"fields":[)" + fields + ']',
            identity(name, version) + R"(,"doc":")" + std::string(doc) + '"'};
}

std::string parameter(std::string_view name, std::string_view value) {
    Buffer text;
    json::write_string(text, name);
    text.append(':');
    json::write_string(text, value);
    return std::string(text.view());
}

Schema decimal_schema(const ColumnShape& column, Decimals decimals) {
    if (decimals == Decimals::floating || decimals == Decimals::string)
        return {plain(decimals == Decimals::floating ? "double" : "string")};
    const bool is_money = column.kind == Kind::money;
    if (!is_money && column.size < 0)
        return structure(field("int32", "scale") + ',' + field("bytes", "value"), "data.VariableScaleDecimal",
                         "Variable scaled decimal");
    std::string parameters = parameter("scale", std::to_string(is_money ? 2 : column.scale));
    if (!is_money)
        parameters += ',' + parameter("connect.decimal.precision", std::to_string(column.size));
    return {plain("bytes"), R"(,"name":"org.apache.kafka.connect.data.Decimal","version":1,"parameters":{)" +
                                parameters + '}'};
}

Schema geometry_schema(Kind kind) {
    const std::string srid = field("int32", "srid", true);
    Schema point = structure(field("double", "x") + ',' + field("double", "y") + ',' +
                                 field("bytes", "wkb", true) + ',' + srid,
                             "data.geometry.Point", "Geometry (POINT)");
    if (kind == Kind::point)
        return point;
    if (kind == Kind::circle)
        return structure('{' + point.type + R"(,"optional":false)" + point.identity +
                             R"(,"field":"center"},)" + field("double", "radius"),
                         "data.geometry.Circle", "Geometry (CIRCLE)");
    if (kind == Kind::line)
        return structure(field("double", "a") + ',' + field("double", "b") + ',' + field("double", "c"),
                         "data.geometry.Line", "Geometry (LINE)");
    return structure(
        field("bytes", "wkb") + ',' + srid +
            R"(,{"type":"map","keys":{"type":"string","optional":false},)"
            R"("values":{"type":"string","optional":false},"optional":true,"field":"extensions"})",
        "data.geometry.Geometry", "Geometry", "2");
}

Schema scalar_schema(const ColumnShape& column, Decimals decimals) {
    switch (column.kind) {
    case Kind::boolean:
        return {plain("boolean")};
    case Kind::int16:
        return {plain("int16")};
    case Kind::int32:
        return {plain("int32")};
    case Kind::int64:
        return {plain("int64")};
    case Kind::float32:
        return {plain("float")};
    case Kind::float64:
        return {plain("double")};
    case Kind::numeric:
    case Kind::money:
        return decimal_schema(column, decimals);
    case Kind::text:
    case Kind::printed:
        return {plain("string")};
    case Kind::json:
    case Kind::jsonb:
    case Kind::hstore:
        return named("string", "data.Json");
    case Kind::uuid:
        return named("string", "data.Uuid");
    case Kind::xml:
        return named("string", "data.Xml");
    case Kind::ltree:
        return named("string", "data.Ltree");
    case Kind::tsvector:
        return named("string", "data.Tsvector");
    case Kind::enumeration:
        return named("string", "data.Enum", parameter("allowed", column.labels));
    case Kind::bytes:
    case Kind::unknown:
        return {plain("bytes")};
    case Kind::bits:
        return named(
            "bytes", "data.Bits",
            parameter("length", std::to_string(column.size < 0 ? std::numeric_limits<std::int32_t>::max()
                                                               : column.size)));
    case Kind::date:
        return named("int32", "time.Date");
    case Kind::time:
        return counts_milliseconds(column) ? named("int32", "time.Time") : named("int64", "time.MicroTime");
    case Kind::timetz:
        return named("string", "time.ZonedTime");
    case Kind::timestamp:
        return named("int64", counts_milliseconds(column) ? "time.Timestamp" : "time.MicroTimestamp");
    case Kind::timestamptz:
        return named("string", "time.ZonedTimestamp");
    case Kind::interval:
        return named("int64", "time.MicroDuration");
    default:
        return geometry_schema(column.kind);
    }
}

void write_open_schema(Buffer& out, const Schema& schema, bool is_optional) {
    out.append('{');
    out.append(schema.type);
    out.append(is_optional ? R"(,"optional":true)" : R"(,"optional":false)");
    out.append(schema.identity);
}

} // namespace

void write_field_schema(Buffer& out, const ColumnShape& column, Decimals decimals) {
    Schema schema = scalar_schema(column, decimals);
    if (column.is_array) {
        Buffer items;
        write_open_schema(items, schema, column.may_hold_nulls);
        schema = {plain("array") + R"(,"items":)" + std::string(items.view()) + '}'};
    }
    // Of the geometric types, Debezium only lets a point be required.
    write_open_schema(out, schema, !column.is_required || column.kind > Kind::point);

    const std::size_t without_default = out.size();
    out.append(R"(,"default":)");
    if (!write_default(out, column, decimals))
        out.truncate(without_default);
    out.append(R"(,"field":)");
    json::write_string(out, column.name);
    out.append('}');
}

} // namespace outbox::formats::debezium
