#include "cli/apply/publisher_plan.hpp"

#include "cli/apply/catalog.hpp"
#include "cli/apply/publisher_query.hpp"
#include "cli/apply/quoting.hpp"

namespace outbox::cli {
namespace {

constexpr unsigned timestamptz_oid = 1184;
constexpr std::string_view no_such_operator = "42883";

// As the view outbox.publishers would show it.
std::string canonical(Connection& connection, const Text& text, const std::string& type) {
    if (!text)
        return {};
    return at_line(text.line, [&] {
        return connection.query("SELECT to_jsonb($1::" + type + ") #>> '{}'", {text.value}).text();
    });
}

std::string_view first_characters(std::string_view text, int count) {
    std::size_t end = 0;
    for (; end < text.size(); ++end)
        if ((text[end] & 0xc0) != 0x80 && count-- == 0)
            break;
    return text.substr(0, end);
}

// That the server parses the user's query by itself also proves that it stays inside our parentheses.
std::string compile(Connection& connection, const BusinessObject& object) {
    const WindowQuery& query = object.query;
    const UsersSearchPath path(connection);
    connection.query("SAVEPOINT attempt");
    for (const std::string* rows = &query.with_text;; rows = &query.with_times) {
        try {
            const Result shape = connection.describe(*rows, {timestamptz_oid, timestamptz_oid});
            connection.query("RELEASE attempt");
            std::vector<std::string> columns;
            for (int column = 0; column < shape.columns(); ++column)
                columns.emplace_back(shape.column_name(column));
            return compile_query(object, *rows, columns);
        } catch (const ConnectionError&) {
            throw;
        } catch (const ServerError& error) {
            if (error.sqlstate != no_such_operator || rows == &query.with_times)
                throw Mistake(error.position > 0 ? query.line_at(first_characters(*rows, error.position - 1))
                                                 : query.line,
                              error);
            connection.query("ROLLBACK TO attempt");
        }
    }
}

// It only says where the first window starts. Moving a publisher would repeat or skip rows.
void choose_start(Connection& connection, const PublisherInstance& instance,
                  const std::optional<Settings>& stored, Declaration& publisher, Warnings& warnings) {
    const std::string given = canonical(connection, instance.start_at, "timestamptz");
    publisher.initial["start_at"] = given;
    if (!stored && given.empty()) {
        publisher.initial["start_at"] =
            connection.query("SELECT to_jsonb(date_trunc('second', now())) #>> '{}'").text();
        warnings.push_back({publisher.line, "without \"initialFetchValue\", the first window starts now"});
    } else if (stored && !given.empty() && given != stored->at("start_at")) {
        warnings.push_back(
            {instance.start_at.line,
             "\"initialFetchValue\" does not move a publisher that exists; to do so, run SELECT "
             "outbox.alter_publisher(" +
                 sql_literal(instance.name.value) + ", start_at => " + sql_literal(given) + ");"});
    }
}

} // namespace

void plan_publisher(Connection& connection, const PublisherInstance& instance, const std::string& start,
                    Plan& plan, Warnings& warnings) {
    Declaration publisher;
    publisher.object = {Kind::publisher, instance.name.value};
    publisher.line = instance.name.line;
    publisher.settings["event_type"] = instance.name.value;
    publisher.settings["query"] = compile(connection, instance.object);
    publisher.settings["step"] = canonical(connection, instance.step, "interval");
    publisher.settings["schedule"] = instance.schedule.value;
    publisher.settings["catch_up"] = instance.catch_up ? "true" : "false";
    publisher.settings["end_at"] = canonical(connection, instance.end_at, "timestamptz");
    publisher.settings["not_before"] = canonical(connection, instance.not_before, "timestamptz");
    const std::optional<Settings> stored = stored_settings(connection, publisher.object);
    if (stored && stored->contains("time_zone") && stored->at("time_zone") != "UTC")
        warnings.push_back({publisher.line, "the publisher's time_zone is not UTC, so its query may misread "
                                            "the placeholders and miss rows"});
    choose_start(connection, instance, stored, publisher, warnings);
    publisher.blame = {{"invalid query", instance.object.query.line},
                       {"schedule", instance.schedule.line},
                       {"step \"", instance.step.line},
                       {"end_at", instance.end_at.line},
                       {"start_at", instance.start_at.line},
                       {"not_before", instance.not_before.line}};
    plan.push_back(std::move(publisher));

    Declaration stream;
    stream.object = {Kind::stream, instance.name.value};
    stream.line = instance.name.line;
    stream.settings = {{"sink", instance.sink.value},
                       {"event_types", instance.name.value},
                       {"encryption_key", instance.encryption_key.value}};
    stream.initial["start"] = start;
    stream.blame = {{"encryption", instance.encryption_key.line}, {"sink \"", instance.sink.line}};
    plan.push_back(std::move(stream));
}

} // namespace outbox::cli
