#include "engine/format.hpp"

#include <array>

#include "common/error.hpp"
#include "common/spelling.hpp"
#include "engine/formats/formats.hpp"

namespace outbox {
namespace {

struct KnownFormat {
    std::string_view name;
    std::unique_ptr<Format> (*make)(const FormatOptions&, const formats::Destination&);
    std::vector<std::string_view> options;
};

struct KnownDestination : formats::Destination {
    std::string_view default_format;
    bool takes_any_format = true;
};

constexpr std::array<KnownDestination, 6> destinations = {{
    {{.name = "plugin"}, "cloudevents"},
    {{.name = "file"}, "cloudevents"},
    {{.name = "kafka", .carries_headers = true, .carries_bytes = true}, "payload"},
    {{.name = "http", .carries_headers = true, .carries_bytes = true}, "cloudevents"},
    {{.name = "sqs", .carries_headers = true}, "cloudevents"},
    {{.name = "nakadi"}, "nakadi", false},
}};

template <typename Table>
const auto& find_named(const Table& table, std::string_view what, std::string_view name) {
    std::vector<std::string_view> names;
    for (const auto& entry : table) {
        if (entry.name == name)
            return entry;
        names.push_back(entry.name);
    }
    throw unknown_name(what, name, names);
}

const KnownFormat& find_format(std::string_view name) {
    static const std::vector<KnownFormat> known = {
        {"cloudevents", formats::make_cloudevents, {"mode", "source"}},
        {"debezium",
         formats::make_debezium,
         {"schema", "key_schema", "topic_prefix", "topic.prefix", "decimal_handling_mode",
          "decimal.handling.mode", "unavailable_value_placeholder", "unavailable.value.placeholder",
          "include_unknown_datatypes", "include.unknown.datatypes", "tombstones.on.delete"}},
        {"nakadi", formats::make_nakadi, {"category", "data_type", "delete_member"}},
        {"payload", formats::make_payload, formats::payload_option_names()},
        {"protobuf",
         formats::make_protobuf,
         {"descriptor_set", "ignore_unknown_fields", "message", "schema_id"}},
    };
    return find_named(known, "format", name);
}

const KnownDestination& find_destination(std::string_view name) {
    return find_named(destinations, "sink kind", name);
}

constexpr std::string_view tombstones_option = "tombstones_on_delete";

bool wants_tombstones(std::string_view format, const FormatOptions& options, std::string_view destination) {
    const std::string_view name =
        options.contains(tombstones_option) ? tombstones_option : "tombstones.on.delete";
    const auto choice = formats::find_choice(options, name, {"true", "false"});
    if (choice == "true" && destination != "kafka")
        throw Error(sqlstate::invalid_parameter_value, "only Kafka has tombstones",
                    "Leave out the option " + in_quotes(name) + ".");
    return choice ? choice == "true" : format == "debezium" && destination == "kafka";
}

} // namespace

std::unique_ptr<Format> make_format(std::string_view name, const FormatOptions& options,
                                    std::string_view destination) {
    const KnownFormat& format = find_format(name);
    const KnownDestination& target = find_destination(destination);
    if (!target.takes_any_format && name != target.default_format)
        throw Error(sqlstate::invalid_parameter_value,
                    "a sink of kind " + in_quotes(destination) + " cannot carry format " + in_quotes(name),
                    "Use format " + in_quotes(target.default_format) + ".");
    const std::vector<std::string_view> valid = format_option_names(name);
    for (const auto& option : options)
        if (!formats::is_among(option.first, valid))
            throw unknown_name(std::string(name) + " format option", option.first, valid);
    std::unique_ptr<Format> made = format.make(options, target);
    made->tombstones_on_delete = wants_tombstones(name, options, destination);
    return made;
}

std::string_view default_format(std::string_view destination) {
    return find_destination(destination).default_format;
}

std::vector<std::string_view> format_option_names(std::string_view name) {
    std::vector<std::string_view> names = find_format(name).options;
    if (name != "nakadi")
        names.push_back(tombstones_option);
    return names;
}

} // namespace outbox
