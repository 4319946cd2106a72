#include "decoder/format.hpp"

#include <array>

#include "common/error.hpp"
#include "common/spelling.hpp"
#include "decoder/formats/formats.hpp"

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
        {"nakadi", formats::make_nakadi, {"category", "data_type"}},
        {"payload", formats::make_payload, {}},
        {"protobuf",
         formats::make_protobuf,
         {"descriptor_set", "ignore_unknown_fields", "message", "schema_id"}},
    };
    return find_named(known, "format", name);
}

const KnownDestination& find_destination(std::string_view name) {
    return find_named(destinations, "sink kind", name);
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
    for (const auto& option : options)
        if (!formats::is_among(option.first, format.options))
            throw unknown_name(std::string(name) + " format option", option.first, format.options);
    return format.make(options, target);
}

std::string_view default_format(std::string_view destination) {
    return find_destination(destination).default_format;
}

std::vector<std::string_view> format_option_names(std::string_view name) {
    return find_format(name).options;
}

} // namespace outbox
