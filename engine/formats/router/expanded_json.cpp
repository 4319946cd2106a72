#include "engine/formats/router/expanded_json.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <utility>
#include <vector>

#include "common/error.hpp"
#include "common/json/json_text.hpp"
#include "common/text.hpp"
#include "engine/formats/debezium/debezium_values.hpp"

namespace outbox::formats {
namespace {

// `none` is left out of its object. `bytes` is a null that is kept, and gives way to any other type.
enum class Type : std::uint8_t { none, bytes, string, boolean, int32, int64, float64, array, object };

constexpr std::array<std::string_view, 9> type_names = {"",      "bytes",  "string", "boolean", "int32",
                                                        "int64", "double", "array",  "struct"};

struct Schema {
    Type type = Type::none;
    std::string name = {};          // of an object's member
    std::vector<Schema> parts = {}; // an object's members, or an array's element; none for an empty array
    bool is_required = false;

    bool operator==(const Schema&) const = default;
};

struct Conflict : BadEvent {
    Conflict() : BadEvent("the payload fits no schema") {}
};

// A member of the schema takes about 250 bytes, and its text may take 8. Objects in an array share theirs.
constexpr std::size_t most_members = 250'000;

// A name that is given twice has its first place and its last value.
struct Object {
    explicit Object(std::string_view text) {
        json::Members members(text);
        while (const std::optional<json::Member> member = members.next()) {
            const auto [place, is_new] =
                values.insert_or_assign(json::unescaped(member->name), member->value);
            if (is_new)
                in_order.push_back(&*place);
            if (in_order.size() > most_members)
                throw Conflict();
        }
    }

    std::map<std::string, std::string_view> values;
    std::vector<const std::pair<const std::string, std::string_view>*> in_order;
};

std::int64_t whole_number(std::string_view text) {
    std::int64_t value = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc())
        throw Conflict();
    return value;
}

Type number_type(std::string_view text) {
    if (text.find_first_of(".eE") != std::string_view::npos)
        return Type::float64;
    return std::in_range<std::int32_t>(whole_number(text)) ? Type::int32 : Type::int64;
}

// Each object in an array gets the members of all others, which takes quadratic time and room.
struct Inference : ExpansionRules {
    std::size_t merges_left;
    std::size_t members = 0; // in the schemas that are being held
};
constexpr std::size_t spare_merges = std::size_t{1} << 18;

void merge(Schema& into, Schema other, Inference& rules);

void merge_members(Schema& into, Schema other, Inference& rules) {
    if (into.parts.size() > rules.merges_left)
        throw Conflict();
    rules.merges_left -= into.parts.size();
    // The names must not move while the index views them.
    into.parts.reserve(into.parts.size() + other.parts.size());
    std::map<std::string_view, Schema*> known;
    for (Schema& member : into.parts)
        known.emplace(member.name, &member);
    for (Schema& member : other.parts) {
        if (const auto found = known.find(member.name); found != known.end()) {
            merge(*found->second, std::move(member), rules);
            --rules.members;
        } else {
            into.parts.push_back(std::move(member));
        }
    }
}

void merge(Schema& into, Schema other, Inference& rules) {
    if (other.type <= Type::bytes) {
        into.type = std::max(into.type, other.type);
    } else if (into.type <= Type::bytes || (into.type == other.type && into.parts.empty())) {
        into.type = other.type;
        into.parts = std::move(other.parts);
        into.is_required = other.is_required;
    } else if (into.type != other.type) {
        throw Conflict();
    } else if (into.type == Type::object) {
        merge_members(into, std::move(other), rules);
    } else if (!other.parts.empty()) {
        merge(into.parts.front(), std::move(other.parts.front()), rules);
    }
}

Schema infer(std::string_view value, Inference& rules);

// Debezium goes by the first element that is not null, and takes an empty array there for one of strings.
Schema infer_first(std::string_view element, Inference& rules) {
    Schema schema = infer(element, rules);
    if (schema.type == Type::none)
        throw Conflict();
    if (schema.type == Type::array && schema.parts.empty())
        schema.parts.push_back({Type::string});
    return schema;
}

Schema infer_array(std::string_view array, Inference& rules) {
    std::optional<Schema> first;
    Schema merged;
    bool has_nulls = false;
    json::Elements elements(array);
    while (const std::optional<std::string_view> element = elements.next()) {
        const std::size_t members_before = rules.members;
        if (*element == "null") {
            has_nulls = true;
        } else if (!first) {
            merged = first.emplace(infer_first(*element, rules));
        } else if (Schema next = infer(*element, rules); next != *first) {
            merge(merged, std::move(next), rules);
            // Debezium's union of different objects is not optional.
            merged.is_required = merged.type == Type::object;
        } else {
            rules.members = members_before;
        }
    }
    if (!first && !has_nulls)
        return {rules.keeps_empty_arrays ? Type::array : Type::none};
    if (!first)
        merged = infer_first("null", rules);
    Schema schema{Type::array};
    schema.parts.push_back(std::move(merged));
    return schema;
}

Schema infer_object(std::string_view text, Inference& rules) {
    Schema schema{Type::object};
    const Object object(text);
    rules.members += object.in_order.size();
    if (rules.members > most_members)
        throw Conflict();
    for (const auto* member : object.in_order) {
        Schema part = infer(member->second, rules);
        part.name = member->first;
        if (part.type != Type::none)
            schema.parts.push_back(std::move(part));
        else
            --rules.members;
    }
    return schema;
}

Schema infer(std::string_view value, Inference& rules) {
    switch (value.front()) {
    case '{':
        return infer_object(value, rules);
    case '[':
        return infer_array(value, rules);
    case '"':
        return {Type::string};
    case 't':
    case 'f':
        return {Type::boolean};
    case 'n':
        return {rules.keeps_nulls ? Type::bytes : Type::none};
    default:
        return {number_type(value)};
    }
}

std::string significant_digits(std::string_view number) {
    std::string digits(number.substr(0, number.find_first_of("eE")));
    std::erase_if(digits, [](char each) { return each == '-' || each == '.'; });
    digits.erase(0, digits.find_first_not_of('0'));
    digits.erase(digits.find_last_not_of('0') + 1);
    return digits;
}

// As Java prints a double, unless that would lose digits.
void write_fraction(Buffer& out, std::string_view number) {
    const std::size_t start = out.size();
    if (debezium::write_double(out, number) &&
        significant_digits(out.view().substr(start)) == significant_digits(number))
        return;
    out.truncate(start);
    out.append(number);
}

void write_value(Buffer& out, std::string_view value, const Schema& schema);

void write_array(Buffer& out, std::string_view array, const Schema& schema) {
    // An empty array has not had its say in the schema.
    if (schema.type != Type::array)
        throw Conflict();
    out.append('[');
    json::Elements elements(array);
    for (bool is_first = true; const std::optional<std::string_view> element = elements.next();
         is_first = false) {
        out.append(is_first ? "" : ",");
        if (*element == "null" && schema.parts.at(0).is_required)
            throw Conflict();
        write_value(out, *element, schema.parts.at(0));
    }
    out.append(']');
}

void write_object(Buffer& out, std::string_view text, const Schema& schema) {
    const Object object(text);
    out.append('{');
    for (const Schema& member : schema.parts) {
        out.append(&member == schema.parts.data() ? "" : ",");
        json::write_string(out, member.name);
        out.append(':');
        const auto found = object.values.find(member.name);
        write_value(out, found != object.values.end() ? found->second : "null", member);
    }
    out.append('}');
}

void write_value(Buffer& out, std::string_view value, const Schema& schema) {
    if (value.front() == '[')
        write_array(out, value, schema);
    else if (value.front() == '{')
        write_object(out, value, schema);
    else if (value.front() == '"' && value.find('\\') != std::string_view::npos)
        json::write_string(out, json::unescaped(value));
    else if (schema.type == Type::float64 && value != "null")
        write_fraction(out, value);
    else
        out.append(value == "-0" ? "0" : value);
}

// A struct is named by its path, which starts again inside an array of arrays.
void open_schema(Buffer& out, const Schema& schema, const std::optional<std::string>& path) {
    out.append(R"({"type":")");
    out.append(type_names.at(static_cast<std::size_t>(schema.type)));
    out.append('"');
    if (schema.type == Type::array) {
        const Schema strings{Type::string};
        const Schema& element = schema.parts.empty() ? strings : schema.parts.front();
        out.append(R"(,"items":)");
        open_schema(out, element, element.type == Type::object ? path : std::nullopt);
        out.append('}');
    } else if (schema.type == Type::object) {
        out.append(R"(,"fields":[)");
        for (const Schema& member : schema.parts) {
            out.append(&member == schema.parts.data() ? "" : ",");
            open_schema(out, member, path && !path->empty() ? *path + '.' + member.name : member.name);
            out.append(R"(,"field":)");
            json::write_string(out, member.name);
            out.append('}');
        }
        out.append(']');
    }
    out.append(schema.is_required ? R"(,"optional":false)" : R"(,"optional":true)");
    if (schema.type == Type::object && path) {
        out.append(R"(,"name":)");
        json::write_string(out, *path);
    }
}

} // namespace

bool write_expanded(std::string_view payload, ExpansionRules rules, Buffer& value, Buffer* schema,
                    std::string_view name) {
    if (!payload.starts_with('{'))
        return false;
    const std::size_t start = value.size();
    const std::size_t schema_start = schema != nullptr ? schema->size() : 0;
    try {
        json::check_depth(payload);
        Inference inference{rules, payload.size() + spare_merges};
        const Schema inferred = infer(payload, inference);
        write_value(value, payload, inferred);
        if (schema != nullptr)
            open_schema(*schema, inferred, std::string(name));
        return true;
    } catch (const BadEvent&) {
        // Also for a payload that is too deep, grows too large, or has half of a surrogate pair.
        value.truncate(start);
        if (schema != nullptr)
            schema->truncate(schema_start);
        return false;
    }
}

} // namespace outbox::formats
