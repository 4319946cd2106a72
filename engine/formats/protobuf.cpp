// Writes outbox.v1.Event of control/pg_outbox.proto, or leaves the payload for the sender to convert.
#include <array>

#include "common/error.hpp"
#include "common/protobuf_wire.hpp"
#include "common/spelling.hpp"
#include "common/text.hpp"
#include "engine/formats/formats.hpp"

namespace outbox::formats {
namespace {

using protobuf::write_bytes;
using protobuf::write_number;

namespace event_field {
enum : unsigned { id = 1, type, key, headers, json, binary, op, time, source, sequence };
}
namespace source_field {
enum : unsigned { database = 1, schema, table, transaction_id, lsn };
}
namespace timestamp_field {
enum : unsigned { seconds = 1, nanos };
}
namespace map_field {
enum : unsigned { key = 1, value };
}

class EventFormat final : public Format {
public:
    EventFormat(std::optional<std::uint32_t> schema_id, const Destination& destination)
        : destination_(destination) {
        if (schema_id)
            protobuf::write_confluent_prefix(prefix_, *schema_id, std::array{0U});
    }

    void write(const Event& event, MessageBuilder& out) override {
        Buffer& body = out.body;
        body.clear();
        body.append(prefix_.view());
        write_bytes(body, event_field::id, event.id);
        write_bytes(body, event_field::type, event.type);
        if (event.key)
            write_bytes(body, event_field::key, *event.key);
        for (const Header& header : event.headers)
            write_bytes(body, event_field::headers, entry_of(header));
        if (event.payload_kind != PayloadKind::null)
            write_bytes(body,
                        event.payload_kind == PayloadKind::json ? event_field::json : event_field::binary,
                        event.payload);
        write_bytes(body, event_field::op, op_name(event.op));
        write_bytes(body, event_field::time, timestamp_of(event.time));
        write_bytes(body, event_field::source, source_of(event));
        part_.clear();
        write_sequence(part_, event.position);
        write_bytes(body, event_field::sequence, part_.view());

        out.message.body = body.view();
        out.message.content_type = protobuf::content_type;
        write_plain_headers(event, destination_, headers_, out.message);
    }

private:
    std::string_view entry_of(const Header& header) {
        part_.clear();
        write_bytes(part_, map_field::key, header.name);
        write_bytes(part_, map_field::value, header.value);
        return part_.view();
    }

    std::string_view timestamp_of(std::int64_t microseconds) {
        constexpr std::int64_t per_second = 1'000'000;
        constexpr std::int64_t year_1 = -62'135'596'800 * per_second;
        constexpr std::int64_t year_10000 = 253'402'300'800 * per_second;
        if (microseconds < year_1 || microseconds >= year_10000)
            throw BadEvent("the event's time is outside the years 1 to 9999");
        // The fraction counts forward, also before 1970.
        const std::int64_t fraction = (microseconds - year_1) % per_second;
        part_.clear();
        write_number(part_, timestamp_field::seconds,
                     static_cast<std::uint64_t>((microseconds - fraction) / per_second));
        write_number(part_, timestamp_field::nanos, static_cast<std::uint64_t>(fraction * 1000));
        return part_.view();
    }

    std::string_view source_of(const Event& event) {
        part_.clear();
        write_bytes(part_, source_field::database, event.source.database);
        write_bytes(part_, source_field::schema, event.source.schema);
        write_bytes(part_, source_field::table, event.source.table);
        write_number(part_, source_field::transaction_id, event.source.transaction_id);
        write_number(part_, source_field::lsn, event.position.lsn);
        return part_.view();
    }

    Destination destination_;
    HeaderWriter headers_;
    Buffer prefix_;
    Buffer part_;
};

// The payload, which the sender converts to the user's message.
class OwnMessageFormat final : public Format {
public:
    explicit OwnMessageFormat(const Destination& destination) : destination_(destination) {}

    void write(const Event& event, MessageBuilder& out) override {
        set_bare_payload(event, destination_, out);
        write_plain_headers(event, destination_, headers_, out.message);
        // A message that describes a row has no field for it.
        if (const std::string_view partition = truncated_partition(event); !partition.empty()) {
            headers_.add("partition", partition);
            out.message.body = "{}";
        }
    }

private:
    Destination destination_;
    HeaderWriter headers_;
};

std::optional<std::uint32_t> find_schema_id(const FormatOptions& options) {
    const std::optional<std::string_view> text = find_option(options, "schema_id");
    if (!text)
        return std::nullopt;
    const std::int32_t id = parse_number<std::int32_t>(*text).value_or(0);
    if (id < 1)
        throw Error(sqlstate::invalid_parameter_value, "invalid schema_id " + in_quotes(*text),
                    "Use the id that the schema registry gave, from 1 to 2147483647.");
    return id;
}

} // namespace

std::unique_ptr<Format> make_protobuf(const FormatOptions& options, const Destination& destination) {
    const auto carries_bytes = [](const SinkTraits& sink) { return sink.carries_bytes; };
    if (!carries_bytes(destination) && !destination.is_plugin)
        throw Error(sqlstate::invalid_parameter_value,
                    "a sink of kind " + in_quotes(destination.name) + " cannot carry format \"protobuf\"",
                    "It carries only text. Use a sink of kind " + sink_kinds_with(carries_bytes) +
                        ", or another format.");
    const std::optional<std::uint32_t> schema_id = find_schema_id(options);

    if (!options.contains("message")) {
        for (const char* name : {"descriptor_set", "ignore_unknown_fields"})
            if (options.contains(name))
                throw Error(sqlstate::invalid_parameter_value,
                            "option " + in_quotes(name) + " needs option \"message\"",
                            "Name your message with its package, such as shop.v1.Order.");
        return std::make_unique<EventFormat>(schema_id, destination);
    }
    if (destination.is_plugin)
        throw Error(sqlstate::feature_not_supported, "the plugin cannot write a message of your own",
                    "Leave out option \"message\" to get outbox.v1.Event, or use a stream.");
    return std::make_unique<OwnMessageFormat>(destination);
}

} // namespace outbox::formats
