#include "cli/apply/operator/operator_streams.hpp"

#include <algorithm>

#include "common/ascii.hpp"
#include "common/spelling.hpp"

namespace outbox::cli {
namespace {

constexpr int largest_batch = 50000;

// It becomes a pattern and a topic, where * and {...} would mean more than themselves.
Text event_type_of(const Node& node) {
    const Text name = node.text();
    const auto is_plain = [](char c) {
        return ascii::is_alphanumeric(c) || c == '_' || c == '.' || c == '-';
    };
    if (!std::ranges::all_of(name.value, is_plain))
        throw Mistake(name.line, "invalid event type " + in_quotes(name.value),
                      R"(Use ASCII letters, digits, "_", "." and "-".)");
    return name;
}

void read_recovery(const Node& settings, std::optional<bool> enabled, OperatorTable& table,
                   Warnings& warnings) {
    const Text target = event_type_of(settings["recoveryEventType"]);
    const bool ignore = settings["ignoreRecovery"].boolean().value_or(false);
    if (!enabled.value_or(static_cast<bool>(target))) {
        table.on_error = "retry";
        if (ignore)
            warnings.push_back(
                {settings["ignoreRecovery"].line,
                 "\"ignoreRecovery\" has no effect without \"enableRecovery\": a bad event is retried"});
        if (target)
            warnings.push_back(
                {target.line, "\"recoveryEventType\" has no effect while \"enableRecovery\" is false"});
    } else if (ignore) {
        table.on_error = "skip";
        if (target)
            warnings.push_back(
                {target.line, "\"recoveryEventType\" gets no events while \"ignoreRecovery\" is true"});
    } else {
        table.on_error = "dead_letter";
        table.dead_letter_topic = target ? target.value : table.event_type.value + "-dead-letter-queue";
    }
}

std::vector<OperatorTable> read_tables(const Node& entry, Warnings& warnings) {
    const std::optional<bool> recovery = entry["enableRecovery"].boolean();
    std::vector<OperatorTable> tables;
    std::vector<std::string_view> names;
    for (const Node& settings : entry.required("tables").members()) {
        settings.allow_only(
            {"eventType", "idColumn", "payloadColumn", "recoveryEventType", "ignoreRecovery"});
        OperatorTable& table = tables.emplace_back();
        table.name = {settings.name, settings.line};
        table.event_type = event_type_of(settings.required("eventType"));
        table.id_column = settings["idColumn"].text();
        table.payload_column = settings["payloadColumn"].text();
        table.filter = entry["filter"][settings.name].text();
        read_recovery(settings, recovery, table, warnings);
        names.push_back(settings.name);
    }
    // The operator would drop such a filter without a word, and send everything.
    for (const Node& filter : entry["filter"].members())
        if (std::ranges::find(names, filter.name) == names.end())
            throw Mistake(
                filter.line, "the filter is for " + in_quotes(filter.name) + ", which is not in \"tables\"",
                "Spell it as there. Did you mean " + in_quotes(nearest_name(filter.name, names)) + "?");
    return tables;
}

} // namespace

void read_operator_stream(const Node& entry, std::vector<OperatorStream>& streams, Warnings& warnings) {
    entry.allow_only(
        {"applicationId", "database", "tables", "filter", "enableRecovery", "batchSize", "cpu", "memory"});
    OperatorStream stream{entry.required("applicationId").text(), entry.required("database").text(),
                          entry["batchSize"].positive_integer(largest_batch).value_or(1),
                          read_tables(entry, warnings)};
    for (const char* resource : {"cpu", "memory"})
        if (entry[resource])
            warnings.push_back(
                {entry[resource].line,
                 in_quotes(resource) + " has no meaning here: a stream runs in the database server"});

    const auto earlier = std::ranges::find_if(streams, [&](const OperatorStream& other) {
        return other.application.value == stream.application.value &&
               other.database.value == stream.database.value;
    });
    if (earlier == streams.end()) {
        streams.push_back(std::move(stream));
        return;
    }
    if (earlier->batch_size != stream.batch_size)
        warnings.push_back({entry.line, "this entry shares a stream with that on line " +
                                            std::to_string(earlier->application.line) +
                                            ", so the smaller \"batchSize\" holds for both"});
    earlier->batch_size = std::min(earlier->batch_size, stream.batch_size);
    earlier->tables.insert(earlier->tables.end(), stream.tables.begin(), stream.tables.end());
}

} // namespace outbox::cli
