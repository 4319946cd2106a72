#include <array>
#include <charconv>
#include <map>
#include <span>
#include <string>

#include "common/ascii.hpp"
#include "common/byte_block.hpp"
#include "common/error.hpp"
#include "common/json/json_text.hpp"
#include "common/percent_encoding.hpp"
#include "common/text.hpp"
#include "engine/formats/formats.hpp"

namespace outbox::formats {
namespace {

enum class Category : std::uint8_t { data, business, undefined };

// What the broker says of an event type.
struct EventType {
    Category category = Category::data;
    bool compacted = false;
    std::uint32_t chosen_partitions = 0; // how many there are, if the producer chooses among them
};

// Names are as json::Members gives them, in their quotes.
constexpr std::string_view metadata_name = R"("metadata")";
constexpr std::array<std::string_view, 4> envelope_members = {metadata_name, R"("data")", R"("data_type")",
                                                              R"("data_op")"};
constexpr std::array<std::string_view, 8> producer_metadata = {
    R"("eid")",         R"("occurred_at")", R"("partition_compaction_key")",
    R"("partition")",   R"("event_type")",  R"("flow_id")",
    R"("parent_eids")", R"("span_ctx")"};
constexpr std::string_view delete_mark = R"("D")";
constexpr std::array<std::string_view, 3> trace_headers = {"traceparent", "tracestate", "baggage"};
constexpr std::array<std::string_view, 2> partition_headers = {"storedin", "emptied"};
constexpr Uuid url_namespace = {0x6b, 0xa7, 0xb8, 0x11, 0x9d, 0xad, 0x11, 0xd1,
                                0x80, 0xb4, 0x00, 0xc0, 0x4f, 0xd4, 0x30, 0xc8};

Category parse_category(std::string_view name) {
    if (name == "business")
        return Category::business;
    return name == "undefined" ? Category::undefined : Category::data;
}

// Far cheaper than walking the members: two of the name's bytes rule out nearly every stretch.
bool mentions_metadata(std::string_view text) {
    constexpr std::size_t stretch = 4 * block_size;
    constexpr std::size_t reach = stretch + metadata_name.size() - 1;
    const auto starts_in = [](const char* bytes) {
        ByteMatches likely{};
#pragma GCC unroll 4
        for (std::size_t at = 0; at < stretch; at += block_size)
            likely |= (load_block(bytes + at + 1) == 'm') & (load_block(bytes + at + 8) == 'a');
        return first_match(likely) < block_size &&
               std::string_view(bytes, reach).find(metadata_name) != std::string_view::npos;
    };
    if (text.size() < reach)
        return text.find(metadata_name) != std::string_view::npos;
    const std::size_t last = text.size() - reach;
    for (std::size_t at = 0; at < last; at += stretch)
        if (starts_in(text.data() + at))
            return true;
    return starts_in(text.data() + last);
}

// Empty if the object is, or if it has no such member or that is null.
std::string_view find_member(std::string_view object, std::string_view name) {
    if (object.empty())
        return {};
    json::Members members(object);
    while (const auto member = members.next())
        if (member->name == name && member->value != "null")
            return member->value;
    return {};
}

bool is_object(std::string_view value) {
    return !value.empty() && json::is_object(value);
}

template <typename Names>
bool has_members_only_among(std::string_view object, const Names& names) {
    bool has_any = false;
    json::Members members(object);
    while (const auto member = members.next()) {
        if (!is_among(member->name, names))
            return false;
        has_any = true;
    }
    return has_any;
}

void write_member(Buffer& out, const json::Member& member) {
    out.append(member.name);
    out.append(':');
    out.append(member.value);
    out.append(',');
}

void write_members_but_metadata(Buffer& out, std::string_view object) {
    json::Members members(object);
    while (const auto member = members.next())
        if (member->name != metadata_name)
            write_member(out, *member);
}

// Members are written with a comma after each.
void close_object(Buffer& out) {
    if (out.view().back() == ',')
        out.truncate(out.size() - 1);
    out.append('}');
}

// FNV-1a. Changing it would move keys to other partitions, and so break their order.
std::uint32_t partition_of(std::string_view key, std::uint32_t partitions) {
    std::uint64_t hash = 0xcbf29ce484222325;
    for (const char byte : key)
        hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
    return static_cast<std::uint32_t>(hash ^ (hash >> 32)) % partitions;
}

// Writes `"metadata":{...},`: the members that the payload gave, then those that are missing.
class MetadataWriter {
public:
    explicit MetadataWriter(const Destination& destination)
        : places_truncates_(destination.truncates == TruncateDelivery::by_sequence &&
                            !destination.carries_headers) {}

    void write(Buffer& out, const Event& event, const EventType& type, std::string_view given) {
        given_ = given;
        out.append(R"("metadata":{)");
        copy_given(out);
        if (start_missing(out, R"("eid")")) {
            write_eid(out, event);
            out.append(',');
        }
        if (start_missing(out, R"("occurred_at")")) {
            out.append('"');
            out.append(timestamp_of(event.time));
            out.append("\",");
        }
        write_placement(out, event, type);
        span_.clear();
        if (!event.headers.empty())
            add_tracing(out, event.headers);
        if (places_truncates_ && is_of_cdc_table(event))
            add_place_among_truncates(event);
        if (!span_.empty() && start_missing(out, R"("span_ctx")")) {
            write_members(out, '{', span_);
            out.append("},");
        }
        close_object(out);
        out.append(',');
    }

private:
    void copy_given(Buffer& out) const {
        if (given_.empty())
            return;
        json::Members members(given_);
        while (const auto member = members.next())
            if (member->value != "null")
                write_member(out, *member);
    }

    bool start_missing(Buffer& out, std::string_view name) const {
        if (!given_.empty() && !find_member(given_, name).empty())
            return false;
        out.append(name);
        out.append(':');
        return true;
    }

    // The events of one transaction mostly share their time.
    std::string_view timestamp_of(std::int64_t time) {
        if (time != time_ || timestamp_.empty()) {
            timestamp_.clear();
            write_timestamp(timestamp_, time);
            time_ = time;
        }
        return timestamp_.view();
    }

    void write_eid(Buffer& out, const Event& event) {
        out.append('"');
        if (is_uuid(event.id)) {
            out.append(event.id);
        } else {
            name_.clear();
            name_.append("pg_outbox:");
            for (const std::string_view part : {event.source.schema, event.source.table, event.id}) {
                name_.append('/');
                write_percent_encoded(name_, part, Unescaped::uri_component);
            }
            write_uuid(out, uuid_v5(url_namespace, name_.view()));
        }
        out.append('"');
    }

    void write_placement(Buffer& out, const Event& event, const EventType& type) const {
        if (type.compacted && start_missing(out, R"("partition_compaction_key")")) {
            const std::string_view key = event.op == Op::truncate ? event.id : event.key.value_or("");
            if (key.empty())
                throw BadEvent("an event of a compacted Nakadi event type needs a key",
                               sqlstate::data_exception,
                               "Give the event a key, or its payload a metadata.partition_compaction_key.");
            json::write_string(out, key);
            out.append(',');
        }
        if (type.chosen_partitions != 0 && start_missing(out, R"("partition")")) {
            out.append('"');
            write_integer(out, partition_of(event.key.value_or(event.id), type.chosen_partitions));
            out.append("\",");
        }
    }

    void add_tracing(Buffer& out, const std::vector<Header>& headers) {
        const auto flow = std::ranges::find_if(headers, [](const Header& header) {
            return header.name == "flow_id" || ascii::equals_ignoring_case(header.name, "x-flow-id");
        });
        if (flow != headers.end() && start_missing(out, R"("flow_id")")) {
            json::write_string(out, flow->value);
            out.append(',');
        }
        add_to_span(headers, trace_headers);
    }

    // A truncate reaches one partition, so a consumer must find out which rows of the others came before it.
    // Nakadi refuses unknown metadata, and span_ctx is its only map of strings.
    void add_place_among_truncates(const Event& event) {
        sequence_.clear();
        write_sequence(sequence_, event.position);
        span_.push_back({"sequence", sequence_.view()});
        if (event.op == Op::truncate)
            span_.push_back({"op", op_name(event.op)});
        add_to_span(event.headers, partition_headers);
    }

    void add_to_span(const std::vector<Header>& headers, std::span<const std::string_view> names) {
        for (const std::string_view name : names)
            if (const auto found = std::ranges::find(headers, name, &Header::name); found != headers.end())
                span_.push_back(*found);
    }

    bool places_truncates_;
    Buffer sequence_;
    std::string_view given_;
    Buffer name_;
    std::int64_t time_ = 0;
    Buffer timestamp_;
    std::vector<Header> span_;
};

class NakadiFormat final : public Format {
public:
    NakadiFormat(const FormatOptions& options, const Destination& destination)
        : destination_(destination), needs_description_(destination.describes_topics),
          data_type_(find_option(options, "data_type")), metadata_(destination) {
        const std::string_view member = find_option(options, "delete_member").value_or("data_op");
        if (!member.empty())
            delete_member_ = json::quoted(member);
        if (delete_member_ == metadata_name)
            throw Error(sqlstate::invalid_parameter_value, "delete_member cannot be \"metadata\"",
                        "Choose a name that neither Nakadi nor your payloads use.");
        if (const auto name = find_choice(options, "category", {"data", "business", "undefined"}))
            category_ = parse_category(*name);
    }

    bool needs_description() const override { return needs_description_; }

    void describe(std::string_view topic, std::string_view properties) override {
        json::validate(properties);
        EventType type;
        const std::string_view category = find_member(properties, R"("category")");
        if (category.size() >= 2)
            type.category = parse_category(category.substr(1, category.size() - 2));
        type.compacted = find_member(properties, R"("cleanup_policy")").starts_with(R"("compact)");
        if (find_member(properties, R"("partition_strategy")") == R"("user_defined")") {
            const std::string_view count = find_member(properties, R"("partitions")");
            std::from_chars(count.data(), count.data() + count.size(), type.chosen_partitions);
        }
        types_.insert_or_assign(std::string(topic), type);
    }

    void write(const Event& event, MessageBuilder& out) override {
        if (event.payload_kind != PayloadKind::json || !json::is_object(event.payload))
            throw BadEvent("the payload of a Nakadi event must be a JSON object");
        const auto described = types_.find(out.message.topic);
        const EventType type = described == types_.end() ? EventType() : described->second;
        const Category category = category_.value_or(type.category);

        write_plain_headers(event, destination_, headers_, out.message);
        const bool needs_mark = category != Category::data && lacks_mark(event, out.topic_names_op);
        if (category == Category::undefined && !needs_mark) {
            set_bare_payload(event, destination_, out);
            return;
        }
        out.body.clear();
        out.body.append('{');
        if (needs_mark)
            write_member(out.body, {delete_member_, delete_mark});
        if (category == Category::data)
            write_data_event(out.body, event, type);
        else if (category == Category::business)
            write_business_event(out.body, event, type);
        else
            out.body.append(members_of(event.payload));
        close_object(out.body);
        out.message.body = out.body.view();
        out.message.content_type = json_type;
    }

private:
    // Only the category data has a place for the operation. In the others a delete would pass for an update.
    // An event type of its own says as much, and its schema may allow no other member.
    bool lacks_mark(const Event& event, bool topic_names_op) const {
        if (!removes_rows(event) || delete_member_.empty() || (topic_names_op && needs_description_))
            return false;
        json::Members members(event.payload);
        while (const auto member = members.next()) {
            if (member->name != delete_member_)
                continue;
            if (member->value != delete_mark)
                throw BadEvent("the payload has its own member " + delete_member_ +
                                   ", which would mark the event as a delete",
                               sqlstate::data_exception, "Set the option delete_member to another name.");
            return false;
        }
        return true;
    }

    void write_business_event(Buffer& out, const Event& event, const EventType& type) {
        const std::string_view payload = event.payload;
        if (!mentions_metadata(payload)) {
            metadata_.write(out, event, type, {});
            out.append(members_of(payload));
            return;
        }
        const std::string_view given = find_member(payload, metadata_name);
        if (!given.empty() && !is_object(given))
            throw BadEvent("the \"metadata\" of a Nakadi business event must be a JSON object",
                           sqlstate::data_exception, "Rename that member of the payload.");
        metadata_.write(out, event, type, given);
        write_members_but_metadata(out, payload);
    }

    void write_data_event(Buffer& out, const Event& event, const EventType& type) {
        const std::string_view payload = event.payload;
        const std::string_view given = mentions_metadata(payload) ? find_member(payload, metadata_name) : "";
        const bool has_metadata = is_object(given);
        if (has_metadata && has_members_only_among(payload, envelope_members)) {
            if (const std::string_view data = find_member(payload, R"("data")"); is_object(data)) {
                metadata_.write(out, event, type, given);
                start_data(out, event, payload);
                out.append(data);
                return;
            }
        }
        const bool lifted = has_metadata && has_members_only_among(given, producer_metadata);
        metadata_.write(out, event, type, lifted ? given : "");
        start_data(out, event, {});
        if (lifted) {
            out.append('{');
            write_members_but_metadata(out, payload);
            close_object(out);
        } else {
            out.append(payload);
        }
    }

    // Writes data_op and data_type, from `envelope` if that has them, and the name of data.
    void start_data(Buffer& out, const Event& event, std::string_view envelope) const {
        // Nakadi has no truncate.
        constexpr std::array<std::string_view, op_count> data_ops = {R"("C")", R"("U")", R"("D")", R"("S")",
                                                                     R"("D")"};
        // The payload of a deleted row still has the data_op with which it was inserted.
        const std::string_view op = removes_rows(event) ? "" : find_member(envelope, R"("data_op")");
        out.append(R"("data_op":)");
        out.append(op.empty() ? data_ops[static_cast<std::size_t>(event.op)] : op);
        out.append(R"(,"data_type":)");
        if (const std::string_view given = find_member(envelope, R"("data_type")"); !given.empty())
            out.append(given);
        else
            json::write_string(out, data_type_ ? std::string_view(*data_type_) : event.type);
        out.append(R"(,"data":)");
    }

    Destination destination_;
    bool needs_description_;
    std::optional<std::string> data_type_;
    std::string delete_member_; // in its quotes; empty for none
    std::optional<Category> category_;
    std::map<std::string, EventType, std::less<>> types_;
    MetadataWriter metadata_;
    HeaderWriter headers_;
};

} // namespace

std::unique_ptr<Format> make_nakadi(const FormatOptions& options, const Destination& destination) {
    return std::make_unique<NakadiFormat>(options, destination);
}

} // namespace outbox::formats
