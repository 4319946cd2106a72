#include "sender/body/protobuf_json.hpp"

#include <algorithm>

#include <google/protobuf/descriptor.h>

#include "common/ascii.hpp"
#include "common/json/json_text.hpp"
#include "common/text.hpp"

namespace outbox {
namespace {

namespace pb = google::protobuf;

// libprotobuf refuses what is nested deeper.
constexpr int deepest = 200;

bool is_any(const pb::Descriptor& type) {
    return type.well_known_type() == pb::Descriptor::WELLKNOWNTYPE_ANY;
}

// Their JSON has no fields: it is the data itself.
bool holds_any_json(const pb::Descriptor& type) {
    const auto known = type.well_known_type();
    return known == pb::Descriptor::WELLKNOWNTYPE_STRUCT || known == pb::Descriptor::WELLKNOWNTYPE_VALUE ||
           known == pb::Descriptor::WELLKNOWNTYPE_LISTVALUE;
}

// Such as Int64Value, whose JSON is that of its only field.
bool is_wrapper(const pb::Descriptor& type) {
    return type.file()->name() == "google/protobuf/wrappers.proto";
}

const pb::FieldDescriptor* find_field(const pb::Descriptor& type, std::string_view name) {
    for (int i = 0; i < type.field_count(); ++i)
        if (type.field(i)->name() == name || type.field(i)->json_name() == name)
            return type.field(i);
    return nullptr;
}

std::optional<json::Member> find_type_member(std::string_view any) {
    json::Members members(any);
    std::optional<json::Member> member = members.next();
    while (member && json::unescaped(member->name) != "@type")
        member = members.next();
    return member && member->value.starts_with('"') ? member : std::nullopt;
}

// The type that the JSON of an Any names, or null.
const pb::Descriptor* packed_type(std::string_view any, const pb::DescriptorPool& pool) {
    const std::optional<json::Member> member = find_type_member(any);
    const std::string url = member ? json::unescaped(member->value) : "";
    return pool.FindMessageTypeByName(url.substr(url.rfind('/') + 1));
}

// Walks valid JSON together with its message type, in the order of the text. False from a hook ends the walk.
class Walker {
public:
    virtual ~Walker() = default;

    bool walk(std::string_view json, const pb::Descriptor& type) {
        return !json::is_object(json) || visit_object(json, type, 0);
    }

private:
    // Before the members of an Any are read.
    virtual bool on_any(std::string_view /*object*/, const pb::Descriptor* /*packed*/) { return true; }
    virtual bool on_scalar(std::string_view /*value*/, const pb::FieldDescriptor& /*field*/) { return true; }

    bool visit_object(std::string_view object, const pb::Descriptor& declared, int depth) {
        if (depth > deepest)
            return true;
        const pb::Descriptor* type = &declared;
        if (is_any(declared) && json::Members(object).next()) {
            type = packed_type(object, *declared.file()->pool());
            if (!on_any(object, type))
                return false;
        }
        if (type == nullptr || holds_any_json(*type))
            return true;

        json::Members members(object);
        while (const std::optional<json::Member> member = members.next()) {
            const std::string name = json::unescaped(member->name);
            // An Any that packs another has it as "value".
            if (is_any(*type) && name == "value" && json::is_object(member->value)) {
                if (!visit_object(member->value, *type, depth + 1))
                    return false;
            } else if (const pb::FieldDescriptor* field = find_field(*type, name)) {
                if (!visit_value(member->value, *field, depth + 1))
                    return false;
            }
        }
        return true;
    }

    bool visit_value(std::string_view value, const pb::FieldDescriptor& field, int depth) {
        const pb::Descriptor* type = field.message_type();
        if (depth > deepest)
            return true;
        if (value.starts_with('[')) {
            json::Elements elements(value);
            while (const std::optional<std::string_view> element = elements.next())
                if (!visit_value(*element, field, depth + 1))
                    return false;
            return true;
        }
        if (!value.starts_with('{'))
            return on_scalar(value, type != nullptr && is_wrapper(*type) ? *type->field(0) : field);
        if (!field.is_map())
            return type == nullptr || visit_object(value, *type, depth);
        json::Members entries(value);
        while (const std::optional<json::Member> entry = entries.next())
            if (!visit_value(entry->value, *type->map_value(), depth + 1))
                return false;
        return true;
    }
};

// Each change keeps the length of the object that it is made in, so the views around that one stay valid.
class Reorderer final : public Walker {
public:
    explicit Reorderer(std::string& json) : json_(json) {}

private:
    bool on_any(std::string_view object, const pb::Descriptor* packed) override {
        const std::optional<json::Member> member = find_type_member(object);
        if (!member || packed == nullptr)
            return false;
        // `a , type` becomes `type , a`.
        char* const first = writable(object.data() + object.find('"'));
        char* const start = writable(member->name.data());
        char* const end = writable(member->value.data() + member->value.size());
        if (start != first) {
            char* const comma = first + std::string_view(first, start).rfind(',');
            std::rotate(comma, start, end);
            std::rotate(first, comma, end);
        }
        return true;
    }

    char* writable(const char* at) { return json_.data() + (at - json_.data()); }

    std::string& json_;
};

// Takes text such as -1.50e3. Nothing unless it is a whole number that an int64 or a uint64 holds.
std::optional<std::string> plain_integer(std::string_view number) {
    constexpr std::int64_t most_digits = 20;
    const bool is_negative = number.starts_with('-');
    number.remove_prefix(is_negative ? 1 : 0);
    std::optional<std::int32_t> exponent = 0;
    if (const std::size_t mark = number.find_first_of("eE"); mark != std::string_view::npos) {
        const std::string_view text = number.substr(mark + 1);
        exponent = parse_number<std::int32_t>(text.substr(text.starts_with('+') ? 1 : 0));
        number = number.substr(0, mark);
    }
    const std::size_t point = std::min(number.find('.'), number.size());
    std::string digits(number);
    digits.erase(point, 1);
    if (!exponent || digits.empty() || !std::ranges::all_of(digits, ascii::is_digit))
        return std::nullopt;

    const std::size_t leading_zeros = digits.find_first_not_of('0');
    if (leading_zeros == std::string::npos)
        return "0";
    digits.erase(digits.find_last_not_of('0') + 1).erase(0, leading_zeros);
    const std::int64_t whole_digits =
        static_cast<std::int64_t>(point) - static_cast<std::int64_t>(leading_zeros) + *exponent;
    if (whole_digits < std::ssize(digits) || whole_digits > most_digits)
        return std::nullopt;
    digits.resize(static_cast<std::size_t>(whole_digits), '0');
    digits.insert(0, is_negative ? "-" : "");
    if (!parse_number<std::int64_t>(digits) && !parse_number<std::uint64_t>(digits))
        return std::nullopt;
    return digits;
}

class IntegerRewriter final : public Walker {
public:
    explicit IntegerRewriter(std::string_view json) : rest_(json) {}

    std::string finish() { return std::move(out_.append(rest_)); }

private:
    static bool takes_integers(const pb::FieldDescriptor& field) {
        using Field = pb::FieldDescriptor;
        const Field::CppType type = field.cpp_type();
        return type == Field::CPPTYPE_INT32 || type == Field::CPPTYPE_INT64 ||
               type == Field::CPPTYPE_UINT32 || type == Field::CPPTYPE_UINT64 || type == Field::CPPTYPE_ENUM;
    }

    bool on_scalar(std::string_view value, const pb::FieldDescriptor& field) override {
        // The JSON mapping also takes a number in quotes, except for an enum, where that is a name.
        const bool is_quoted = value.starts_with('"') && field.enum_type() == nullptr;
        const std::string_view number = is_quoted ? value.substr(1, value.size() - 2) : value;
        const bool is_number =
            number.starts_with('-') || (!number.empty() && ascii::is_digit(number.front()));
        if (!takes_integers(field) || !is_number)
            return true;
        const std::optional<std::string> digits = plain_integer(number);
        if (!digits)
            return false;
        const auto before = static_cast<std::size_t>(number.data() - rest_.data());
        out_.append(rest_.substr(0, before)).append(*digits);
        rest_.remove_prefix(before + number.size());
        return true;
    }

    std::string_view rest_; // what is not yet in out_
    std::string out_;
};

} // namespace

bool takes_member(const pb::Descriptor& type, std::string_view name) {
    return is_any(type) || holds_any_json(type) || find_field(type, name) != nullptr;
}

bool put_any_types_first(std::string& json, const pb::Descriptor& type) {
    json::validate(json);
    return Reorderer(json).walk(json, type);
}

bool may_have_long_numbers(std::string_view json) {
    constexpr std::size_t exact_digits = 15;
    std::size_t run = 0;
    for (const char byte : json) {
        if (run > 0 && ascii::to_lower(byte) == 'e')
            return true;
        run = ascii::is_digit(byte) || (byte == '.' && run > 0) ? run + 1 : 0;
        if (run > exact_digits)
            return true;
    }
    return false;
}

std::optional<std::string> with_plain_integers(std::string_view json, const pb::Descriptor& type) {
    json::validate(json);
    IntegerRewriter rewriter(json);
    return rewriter.walk(json, type) ? std::optional(rewriter.finish()) : std::nullopt;
}

} // namespace outbox
