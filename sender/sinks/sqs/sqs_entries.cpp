#include "sender/sinks/sqs/sqs_entries.hpp"

#include <algorithm>
#include <random>

#include "common/ascii.hpp"
#include "common/fields.hpp"
#include "common/json/json_text.hpp"
#include "common/text.hpp"
#include "sender/sinks/request_sink.hpp"

namespace outbox::sqs {
namespace {

constexpr std::size_t most_attributes = 10;
constexpr std::string_view attribute_type = "String";
constexpr std::string_view overflow_name = "outbox-headers";

bool is_attribute_name(std::string_view name) {
    constexpr std::size_t longest = 256;
    const auto fits = [](char byte) {
        return ascii::is_alphanumeric(byte) || byte == '_' || byte == '-' || byte == '.';
    };
    return !name.empty() && name.size() <= longest && std::ranges::all_of(name, fits) &&
           name.front() != '.' && name.back() != '.' && name.find("..") == std::string_view::npos &&
           !ascii::starts_with_ignoring_case(name, "aws.") &&
           !ascii::starts_with_ignoring_case(name, "amazon.");
}

// Of U+FFFE and U+FFFF, the only characters of valid JSON that XML forbids, and with it SQS.
std::size_t find_noncharacter(std::string_view text) {
    constexpr std::string_view first_bytes = "\xEF\xBF";
    std::size_t at = text.find(first_bytes);
    while (at != std::string_view::npos && !text.substr(at).starts_with("\uFFFE") &&
           !text.substr(at).starts_with("\uFFFF"))
        at = text.find(first_bytes, at + 1);
    return at;
}

// Not empty, and only characters that XML allows.
bool is_attribute_value(std::string_view value) {
    const auto is_forbidden = [](char byte) {
        return ascii::is_control(byte) && byte != '\t' && byte != '\n' && byte != '\r';
    };
    return !value.empty() && std::ranges::none_of(value, is_forbidden) &&
           find_noncharacter(value) == std::string_view::npos;
}

// A message's headers as attributes. Those that SQS would refuse share one, as a JSON object.
class Attributes {
public:
    explicit Attributes(const Message& message) {
        std::vector<Header> others;
        if (const std::optional<Header> key = key_header(message))
            (is_attribute_value(key->value) ? list_ : others).push_back(*key);
        for (const Header& header : message.headers)
            if (!header.is_null)
                (has_room_for(header) ? list_ : others).push_back(header);
        if (others.empty())
            return;
        if (list_.size() == most_attributes) {
            others.push_back(list_.back());
            list_.pop_back();
        }
        pack(others);
    }

    const std::vector<Header>& list() const { return list_; }

private:
    bool has_room_for(const Header& header) const {
        return list_.size() < most_attributes && is_attribute_name(header.name) &&
               !header.name.starts_with("outbox-") && is_attribute_value(header.value) &&
               std::ranges::find(list_, header.name, &Header::name) == list_.end();
    }

    void pack(const std::vector<Header>& others) {
        Buffer object;
        for (const Header& header : others) {
            object.append(object.empty() ? '{' : ',');
            json::write_string(object, header.name);
            object.append(':');
            json::write_string(object, header.value);
        }
        object.append('}');
        json::write_ascii(overflow_, object.view());
        list_.push_back({overflow_name, overflow_.view()});
    }

    std::vector<Header> list_;
    Buffer overflow_;
};

// Events without a key need no order, so each is a group by itself.
std::string group_id(const Message& message) {
    constexpr std::size_t longest = 128;
    const std::string_view key = message.key.value_or(message.id);
    const bool fits = !key.empty() && key.size() <= longest && std::ranges::all_of(key, ascii::is_visible);
    return fits ? std::string(key) : sha256_hex({key});
}

// For five minutes a FIFO queue drops a message whose id it has seen, and still reports success. So only a
// copy of the very same message may share one: neither another event under the same UUID, nor a replay.
std::string fifo_deduplication_id(const Message& message) {
    static const std::uint32_t process = std::random_device()();
    Buffer all;
    fields::put(all, message.topic);
    fields::put(all, message.id);
    fields::put(all, message.key);
    for (const Header& header : message.headers) {
        fields::put(all, header.name);
        fields::put(all, header.value);
    }
    if (message.is_resent) {
        fields::put(all, process);
        fields::put(all, message.number);
    }
    const std::string digest = sha256_hex({all.view(), message.body.value_or("")});
    return is_uuid(message.id) ? std::string(message.id) + ":" + digest : digest;
}

void write_attributes(Buffer& out, const Message& message) {
    const Attributes attributes(message);
    if (attributes.list().empty())
        return;
    std::string_view opening = R"(,"MessageAttributes":{)";
    for (const Header& attribute : attributes.list()) {
        out.append(std::exchange(opening, ","));
        json::write_string(out, attribute.name);
        out.append(R"(:{"DataType":)");
        json::write_string(out, attribute_type);
        out.append(R"(,"StringValue":)");
        json::write_string(out, attribute.value);
        out.append('}');
    }
    out.append('}');
}

void write_entry(Buffer& out, std::int64_t id, const Message& message, bool fifo) {
    out.append(R"({"Id":")");
    write_integer(out, id);
    out.append(R"(","MessageBody":)");
    Buffer scratch;
    json::write_string(out, body_of(message, scratch));
    if (fifo) {
        out.append(R"(,"MessageGroupId":)");
        json::write_string(out, group_id(message));
        out.append(R"(,"MessageDeduplicationId":)");
        json::write_string(out, fifo_deduplication_id(message));
    }
    write_attributes(out, message);
    out.append('}');
}

} // namespace

std::string_view body_of(const Message& message, Buffer& scratch) {
    constexpr std::size_t character_bytes = 3;
    std::string_view rest = message.body.value_or("");
    std::size_t at =
        message.content_type.ends_with("json") ? find_noncharacter(rest) : std::string_view::npos;
    if (at == std::string_view::npos)
        return rest;
    scratch.clear();
    for (; at != std::string_view::npos; at = find_noncharacter(rest)) {
        scratch.append(rest.substr(0, at));
        json::write_ascii(scratch, rest.substr(at, character_bytes));
        rest.remove_prefix(at + character_bytes);
    }
    scratch.append(rest);
    return scratch.view();
}

std::size_t message_size(const Message& message) {
    Buffer scratch;
    std::size_t size = body_of(message, scratch).size();
    const Attributes attributes(message);
    for (const Header& attribute : attributes.list())
        size += attribute.name.size() + attribute_type.size() + attribute.value.size();
    return size;
}

std::string batch_request(std::string_view queue_url, const Batch& batch) {
    Buffer out;
    out.append(R"({"QueueUrl":)");
    json::write_string(out, queue_url);
    out.append(R"(,"Entries":[)");
    std::int64_t id = 0;
    for (const Message* message : batch.messages) {
        if (id > 0)
            out.append(',');
        write_entry(out, id++, *message, queue_url.ends_with(".fifo"));
    }
    out.append("]}");
    return std::string(out.view());
}

} // namespace outbox::sqs
