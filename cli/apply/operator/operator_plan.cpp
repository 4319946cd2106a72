#include "cli/apply/operator/operator_plan.hpp"

#include <algorithm>
#include <set>

#include "cli/apply/catalog.hpp"
#include "cli/apply/operator/operator_filter.hpp"
#include "cli/apply/quoting.hpp"
#include "common/ascii.hpp"
#include "common/spelling.hpp"

namespace outbox::cli {
namespace {

struct TableName {
    std::string schema;
    std::string table;
};

// The operator splits at every dot and reads the first two parts. With `as_sql`, quotes and case count as in
// SQL.
TableName split_name(std::string_view name, bool as_sql) {
    std::vector<std::string> parts(1);
    bool is_quoted = false;
    for (std::size_t i = 0; i < name.size(); ++i) {
        if (as_sql && is_quoted && name.substr(i).starts_with("\"\""))
            parts.back() += name[i++];
        else if (as_sql && name[i] == '"')
            is_quoted = !is_quoted;
        else if (name[i] == '.' && !is_quoted)
            parts.emplace_back();
        else
            parts.back() += as_sql && !is_quoted ? ascii::to_lower(name[i]) : name[i];
    }
    return parts.size() == 1 ? TableName{"public", parts[0]} : TableName{parts[0], parts[1]};
}

// Empty if there is none.
std::string find_table(Connection& connection, const std::string& listed) {
    for (const bool as_sql : {false, true}) {
        const TableName name = split_name(listed, as_sql);
        const Result found = connection.query(R"(
            SELECT c.oid::regclass FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE nspname = $1::text AND relname = $2::text)",
                                              {name.schema, name.table});
        if (found.rows() != 0)
            return found.text();
    }
    return {};
}

Mistake missing_table(Connector& connector, Connection& connection, const Text& listed) {
    const std::string message = "table " + in_quotes(listed.value) + " does not exist in database " +
                                in_quotes(connection.database());
    std::string elsewhere;
    for (const std::string& database : other_databases(connection)) {
        try {
            if (Connection other = connector.connect(database); !find_table(other, listed.value).empty())
                append(elsewhere, in_quotes(database));
        } catch (const ServerError&) {
            // It was only for the hint.
        }
    }
    if (!elsewhere.empty())
        return {listed.line, message, "It exists in database " + elsewhere + ". Is \"database\" right?"};

    const std::vector<std::string> tables = first_column(connection.query(R"(
        SELECT nspname || '.' || relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p') AND NOT relispartition
          AND nspname !~ '^(pg_.*|information_schema|outbox)$')"));
    const std::string_view nearest = nearest_name(listed.value, {tables.begin(), tables.end()});
    return {listed.line, message,
            nearest.empty() ? "Create it first." : "Did you mean " + in_quotes(nearest) + "?"};
}

// <table>_<event type>_outbox, with the event type's punctuation as underscores or as it is.
constexpr const char* choose_outbox = R"(
    WITH listed AS (SELECT *, relname || '_' || $2::text || '_outbox' AS beside
                    FROM pg_class WHERE oid = $1::regclass)
    SELECT outbox FROM (
        SELECT 1, outbox FROM outbox.event_types WHERE outbox = $1::regclass AND (NOT cdc OR event_type = $2)
        UNION ALL
        SELECT 2, outbox FROM outbox.event_types WHERE relation = $1::regclass AND event_type = $2
        UNION ALL
        SELECT 3, $1::regclass FROM pg_attribute
        WHERE attrelid = $1::regclass AND attname = ANY (ARRAY[$3::text, $4::text]) AND attnum > 0
        HAVING count(*) = 2
        UNION ALL
        SELECT 4, c.oid FROM pg_class c JOIN listed USING (relnamespace)
        WHERE c.relkind IN ('r', 'p')
          AND c.relname IN (beside::name,
                            regexp_replace(lower(beside COLLATE "C"), '[^a-z0-9_]', '_', 'g')::name)
          AND c.oid <> listed.oid
        UNION ALL
        SELECT 5, $1::regclass FROM pg_attribute WHERE attrelid = $1::regclass AND attname = $4::text
        UNION ALL
        SELECT 6, outbox FROM outbox.event_types WHERE outbox = $1::regclass
    ) choices (rank, outbox) ORDER BY rank, outbox LIMIT 1)";

std::string find_outbox(Connector& connector, Connection& connection, const OperatorTable& table,
                        const Settings& defaults) {
    const std::string listed = find_table(connection, table.name.value);
    if (listed.empty())
        throw missing_table(connector, connection, table.name);
    const std::string& payload =
        table.payload_column ? table.payload_column.value : defaults.at("payload_column");
    const std::string& id = table.id_column ? table.id_column.value : defaults.at("id_column");
    const Result chosen = connection.query(choose_outbox, {listed, table.event_type.value, id, payload});
    if (chosen.rows() != 0)
        return chosen.text();
    throw Mistake(table.payload_column ? table.payload_column.line : table.name.line,
                  "table " + listed + " is not an outbox: it has no column " + in_quotes(payload) +
                      ", and no outbox for " + in_quotes(table.event_type.value) + " beside it",
                  "Name its column with \"payloadColumn\", or give it an outbox: SELECT outbox.capture(" +
                      sql_literal(listed) + ", " + sql_literal(table.event_type.value) + ");");
}

Declaration declare_table(Connector& connector, Connection& connection, const OperatorTable& table) {
    const Settings defaults = {{"id_column", "id"}, {"payload_column", "payload"}};
    Declaration declared;
    declared.object = {Kind::table, find_outbox(connector, connection, table, defaults)};
    declared.line = table.name.line;
    declared.names_database = true;
    // The operator's defaults do not overrule a registration that someone made in SQL.
    const std::optional<Settings> stored = stored_settings(connection, declared.object);
    if (!stored || source_of(connection, declared.object))
        declared.settings = defaults;
    declared.settings["event_type"] = table.event_type.value;
    if (table.id_column)
        declared.settings["id_column"] = table.id_column.value;
    if (table.payload_column)
        declared.settings["payload_column"] = table.payload_column.value;
    // As the operator's publications.
    declared.initial["operations"] = "{insert,update}";
    // Without a key, a row's update could overtake its insert.
    declared.initial["key_column"] = table.id_column ? table.id_column.value : defaults.at("id_column");
    declared.blame = {{"id_column", table.id_column.line},
                      {"payload_column", table.payload_column.line},
                      {"event type", table.event_type.line}};
    return declared;
}

// Applications may share a table, which has one registration.
void add_table(const Declaration& table, Plan& plan) {
    const auto earlier = std::ranges::find(plan, table.object, &Declaration::object);
    if (earlier == plan.end())
        plan.push_back(table);
    else if (earlier->settings != table.settings)
        throw Mistake(table.line,
                      "table " + table.object.name + " has other settings on line " +
                          std::to_string(earlier->line),
                      "An outbox has one \"eventType\", \"idColumn\" and \"payloadColumn\".");
}

// Sending a live outbox's history again is seldom wanted, and cannot be undone.
void require_choice_of_start(Connection& connection, const OperatorStream& stream) {
    const Result slot = connection.query(R"(
        SELECT slot_name FROM pg_replication_slots
        WHERE slot_name = format('fes_%s_%s', current_database(), replace($1, '-', '_'))::name
          AND NOT EXISTS (SELECT FROM outbox.streams WHERE name = $1))",
                                         {stream.application.value});
    if (slot.rows() != 0)
        throw Mistake(
            stream.application.line,
            "the operator already streams this application, through slot " + in_quotes(slot.text()),
            "Add --start latest to send only new events, or --start initial to send the tables' rows too.");
}

} // namespace

void plan_operator_stream(Connector& connector, Connection& connection, const OperatorStream& stream,
                          const ApplyOptions& options, Plan& plan) {
    if (options.start.empty())
        require_choice_of_start(connection, stream);
    Declaration declared;
    declared.object = {Kind::stream, stream.application.value};
    declared.line = stream.application.line;
    declared.names_database = true;
    declared.settings = {{"sink", options.sink}, {"batch_size", std::to_string(stream.batch_size)}};
    // A stream takes every outbox of its event types, and a manifest lists tables.
    declared.settings["unlisted_tables"] = "drop";
    declared.initial["start"] = options.start;

    std::set<std::string> event_types;
    for (const OperatorTable& table : stream.tables) {
        const Declaration outbox =
            at_line(table.name.line, [&] { return declare_table(connector, connection, table); });
        const std::string& name = outbox.object.name;
        if (!declared.outboxes.emplace(name, table.event_type.value).second)
            throw Mistake(table.name.line, "outbox " + name + " is listed twice for this application");
        add_table(outbox, plan);
        event_types.insert(table.event_type.value);
        declared.settings["tables." + name + ".on_error"] = table.on_error;
        declared.settings["tables." + name + ".dead_letter_topic"] = table.dead_letter_topic;
        if (!table.filter)
            continue;
        Settings columns = outbox.settings;
        columns.merge(stored_settings(connection, outbox.object).value_or(Settings()));
        const std::string filter =
            translate_filter(table.filter, columns["id_column"], columns["payload_column"]);
        at_line(table.filter.line, [&] { connection.query("SELECT $1::jsonpath", {filter}); });
        declared.settings["tables." + name + ".filter"] = filter;
    }
    for (const std::string& event_type : event_types)
        append(declared.settings["event_types"], event_type);
    plan.push_back(std::move(declared));
}

} // namespace outbox::cli
