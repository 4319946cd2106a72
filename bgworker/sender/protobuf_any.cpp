#include "bgworker/sender/protobuf_any.hpp"

#include <algorithm>

#include <google/protobuf/descriptor.h>

#include "common/json_text.hpp"

namespace outbox {
namespace {

namespace pb = google::protobuf;

// libprotobuf refuses what is nested deeper.
constexpr int deepest = 200;

bool is_any(const pb::Descriptor& type) {
    return type.well_known_type() == pb::Descriptor::WELLKNOWNTYPE_ANY;
}

// The field of that name, if it holds a message or a map.
const pb::FieldDescriptor* message_field(const pb::Descriptor& type, std::string_view name) {
    for (int i = 0; i < type.field_count(); ++i) {
        const pb::FieldDescriptor* field = type.field(i);
        if (field->message_type() != nullptr && (field->name() == name || field->json_name() == name))
            return field;
    }
    return nullptr;
}

// Each change keeps the length of the object that it is made in, so the views around that one stay valid.
class Reorderer {
public:
    explicit Reorderer(std::string& json) : json_(json) {}

    bool visit(std::string_view value, const pb::Descriptor& type, int depth) {
        if (depth > deepest)
            return true;
        if (!value.starts_with('['))
            return !json::is_object(value) || visit_object(value, type, depth);
        json::Elements elements(value);
        while (const std::optional<std::string_view> element = elements.next())
            if (!visit(*element, type, depth + 1))
                return false;
        return true;
    }

private:
    bool visit_object(std::string_view object, const pb::Descriptor& declared, int depth) {
        const pb::Descriptor* type = &declared;
        if (is_any(declared) && json::Members(object).next())
            type = put_type_first(object, *declared.file()->pool());
        if (type == nullptr)
            return false;

        json::Members members(object);
        while (const std::optional<json::Member> member = members.next()) {
            const std::string name = json::unescaped(member->name);
            // An Any that packs another has it as "value".
            if (is_any(*type) && name == "value" && !visit(member->value, *type, depth + 1))
                return false;
            const pb::FieldDescriptor* field = message_field(*type, name);
            if (field != nullptr && !visit_field(member->value, *field, depth + 1))
                return false;
        }
        return true;
    }

    bool visit_field(std::string_view value, const pb::FieldDescriptor& field, int depth) {
        if (!field.is_map() || !json::is_object(value))
            return visit(value, *field.message_type(), depth);
        const pb::Descriptor* type = field.message_type()->map_value()->message_type();
        json::Members entries(value);
        while (const std::optional<json::Member> entry = entries.next())
            if (type != nullptr && !visit(entry->value, *type, depth + 1))
                return false;
        return true;
    }

    // Returns the type that the Any names, or null.
    const pb::Descriptor* put_type_first(std::string_view object, const pb::DescriptorPool& pool) {
        json::Members members(object);
        std::optional<json::Member> member = members.next();
        char* const first = writable(member->name.data());
        while (member && json::unescaped(member->name) != "@type")
            member = members.next();
        if (!member || !member->value.starts_with('"'))
            return nullptr;
        const std::string url = json::unescaped(member->value);

        // `a , type` becomes `type , a`.
        char* const start = writable(member->name.data());
        char* const end = writable(member->value.data() + member->value.size());
        if (start != first) {
            char* const comma = first + std::string_view(first, start).rfind(',');
            std::rotate(comma, start, end);
            std::rotate(first, comma, end);
        }
        return pool.FindMessageTypeByName(url.substr(url.rfind('/') + 1));
    }

    char* writable(const char* at) { return json_.data() + (at - json_.data()); }

    std::string& json_;
};

} // namespace

bool put_any_types_first(std::string& json, const pb::Descriptor& type) {
    json::validate(json);
    return Reorderer(json).visit(json, type, 0);
}

} // namespace outbox
