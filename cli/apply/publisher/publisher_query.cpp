// The query is a nest of SELECTs, and only the innermost sees the user's names, so none can clash with ours.
#include "cli/apply/publisher/publisher_query.hpp"

#include <algorithm>

#include "cli/apply/quoting.hpp"
#include "common/ascii.hpp"
#include "common/spelling.hpp"

namespace outbox::cli {
namespace {

using Batches = BusinessObject::Batches;

std::string select(const std::string& list, const std::string& from, const std::string& rest) {
    return "SELECT " + list + "\nFROM (\n" + from + "\n) " + rest;
}

std::string object_of(const std::string& members) {
    return "(SELECT pg_catalog.to_json(o.*) FROM (SELECT " + members + ") o)";
}

std::string first_of(const std::string& value, const std::string& order = "place") {
    return "(pg_catalog.array_agg(" + value + " ORDER BY " + order + "))[1]";
}

std::string array_of(const std::string& value) {
    return "pg_catalog.array_to_json(pg_catalog.array_agg(" + value + " ORDER BY place))";
}

bool holds_array(const Element& element) {
    return std::ranges::any_of(element.members,
                               [](const Element& member) { return member.is_array || holds_array(member); });
}

class Compiler {
public:
    Compiler(const BusinessObject& object, const std::vector<std::string>& columns)
        : object_(object), columns_(columns), payload_(is_grouped() ? assemble(object.definition) : "body") {}

    std::string compile(const std::string& rows) const {
        std::string sql = select(row_values(), rows, "fetched");
        if (object_.batches != Batches::none)
            sql = select("*, " + batch_number() + " AS batch", sql, "numbered");
        if (is_grouped())
            sql = grouped(sql);
        else if (object_.batches != Batches::none)
            sql = batched(sql);
        return select("key, " + payload_ + " AS payload, id, " + headers() + " AS headers", sql,
                      "messages ORDER BY place");
    }

private:
    bool is_grouped() const { return !object_.group_columns.empty(); }

    // Another case will do, as it does in the query itself.
    std::string column(const Text& name) const {
        auto found = std::ranges::find(columns_, name.value);
        if (found == columns_.end())
            found = std::ranges::find_if(columns_, [&](const std::string& other) {
                return ascii::equals_ignoring_case(other, name.value);
            });
        if (found == columns_.end())
            throw Mistake(name.line, "the query returns no column " + in_quotes(name.value),
                          unknown_name("column", name.value, {columns_.begin(), columns_.end()}).hint());
        require_unique(*found, name.line);
        return "fetched." + sql_identifier(*found);
    }

    void require_unique(const std::string& name, int line) const {
        if (std::ranges::count(columns_, name) > 1)
            throw Mistake(line, "the query returns more than one column " + in_quotes(name),
                          "Rename one with AS.");
    }

    std::string joined(const std::vector<Text>& names) const {
        std::string text;
        for (const Text& name : names)
            append(text, "coalesce(" + column(name) + "::text, '')", " || '_' || ");
        return text.empty() ? "NULL::text" : text;
    }

    // SQL for a group's object of `elements`, whose parts it adds to parts_.
    std::string assemble(const std::vector<Element>& elements) {
        std::string members;
        for (const Element& element : elements) {
            const bool is_part = element.is_array || !holds_array(element);
            if (is_part)
                parts_.push_back(&element);
            append(members, (is_part ? part_name(parts_.size() - 1) : assemble(element.members)) + " AS " +
                                sql_identifier(element.name.value));
        }
        return object_of(members);
    }

    static std::string part_name(std::size_t index) { return "section" + std::to_string(index + 1); }

    // Within one row, an array has only that row's value.
    std::string value_in_row(const Element& element) const {
        if (!element.is_section())
            return column(element.name);
        std::string members;
        for (const Element& member : element.members) {
            const std::string value = value_in_row(member);
            append(members, (member.is_array ? "pg_catalog.json_build_array(" + value + ")" : value) +
                                " AS " + sql_identifier(member.name.value));
        }
        return object_of(members);
    }

    std::string row_values() const {
        std::string list = "row_number() OVER () AS place";
        const auto add = [&](const std::string& value, const std::string& name) {
            append(list, value + " AS " + name, ",\n       ");
        };
        add(joined(object_.key_columns), "key");
        add(joined(object_.id_columns), "id");
        for (std::size_t i = 0; i < object_.group_columns.size(); ++i)
            add(column(object_.group_columns[i]), "group" + std::to_string(i + 1));
        for (std::size_t i = 0; i < parts_.size(); ++i) {
            // As JSON, since array_agg() would refuse a column of arrays that are NULL or of several lengths.
            const std::string value = value_in_row(*parts_[i]);
            add(parts_[i]->is_section() ? value : "pg_catalog.to_json(" + value + ")", part_name(i));
        }
        if (!is_grouped())
            for (const std::string& name : columns_)
                require_unique(name, object_.query.line);
        if (!is_grouped() || object_.batches == Batches::by_bytes)
            add("pg_catalog.to_json(fetched.*)", "body");
        return list;
    }

    // By bytes, a row belongs to the batch in which it ends.
    std::string batch_number() const {
        const std::string position = object_.batches == Batches::by_rows
                                         ? "place"
                                         : "sum(octet_length(body::text) + 1) OVER (ORDER BY place)";
        return "(" + position + " - 1) / " + std::to_string(object_.batch_size);
    }

    std::string grouped(const std::string& rows) const {
        std::string list =
            "min(place) AS place, " + first_of("key") + " AS key, " + first_of("id") + " AS id";
        for (std::size_t i = 0; i < parts_.size(); ++i) {
            const std::string name = part_name(i);
            append(list, (parts_[i]->is_array ? array_of(name) : first_of(name)) + " AS " + name,
                   ",\n       ");
        }
        std::string groups = object_.batches == Batches::none ? "" : "batch";
        for (std::size_t i = 0; i < object_.group_columns.size(); ++i)
            append(groups, "group" + std::to_string(i + 1));
        return select(list, rows, "members GROUP BY " + groups);
    }

    static std::string batched(const std::string& rows) {
        std::string list = "min(place) AS place, " + array_of("body") + " AS body";
        for (const std::string name : {"key", "id"})
            append(list, first_of(name) + " || ';' || " + first_of(name, "place DESC") + " AS " + name,
                   ",\n       ");
        return select(list, rows, "members GROUP BY batch");
    }

    std::string headers() const {
        std::string sql;
        if (!object_.headers.empty())
            sql = sql_literal(json_object(object_.headers)) + "::jsonb";
        if (!object_.id_columns.empty())
            append(sql, "pg_catalog.jsonb_object(ARRAY[" + sql_literal(id_header) + ", id])", " || ");
        return sql.empty() ? "NULL::jsonb" : sql;
    }

    const BusinessObject& object_;
    const std::vector<std::string>& columns_;
    // The elements that are built for each row, and of which a group takes the first or all: arrays, and
    // the largest elements that hold none.
    std::vector<const Element*> parts_;
    std::string payload_;
};

} // namespace

std::string compile_query(const BusinessObject& object, const WindowQuery& rows) {
    return Compiler(object, rows.columns).compile(rows.sql);
}

} // namespace outbox::cli
