#include "cli/apply/operator/operator_filter.hpp"

#include <algorithm>
#include <map>

#include "cli/apply/quoting.hpp"
#include "common/ascii.hpp"
#include "common/json/json_text.hpp"
#include "common/spelling.hpp"

namespace outbox::cli {
namespace {

enum class Type { any, number, string, operation, other };

struct Operand {
    std::string text; // a string's is not yet quoted
    Type type;
    bool is_path;
};

bool is_name_byte(char byte) {
    return ascii::is_alphanumeric(byte) || byte == '_' || byte == '-' ||
           static_cast<unsigned char>(byte) > 127;
}

// A recursive descent, in which each rule returns its text in the server's jsonpath.
class Translator {
public:
    Translator(const Text& filter, const std::string& id_column, const std::string& payload_column)
        : rest_(filter.value), line_(filter.line), id_column_(id_column), payload_column_(payload_column) {}

    std::string filter() {
        take("$");
        if (!take("[") || !take("?") || !take("("))
            fail("it must have the form [?(condition)]");
        std::string predicate = condition(0);
        expect(")");
        expect("]");
        skip_space();
        if (!rest_.empty())
            fail_here("the end");
        return predicate;
    }

private:
    // Both languages bind && tighter than ||.
    std::string condition(int depth) {
        std::string text = term(depth);
        while (true) {
            if (take("&&"))
                text += " && " + term(depth);
            else if (take("||"))
                text += " || " + term(depth);
            else
                return text;
        }
    }

    std::string term(int depth) {
        constexpr int deepest = 100;
        if (depth > deepest)
            fail("it is nested too deeply");
        if (take("!"))
            return "!(" + term(depth + 1) + ")";
        if (!take("("))
            return test();
        const std::string inner = condition(depth + 1);
        expect(")");
        return "(" + inner + ")";
    }

    std::string test() {
        const Operand left = operand();
        if (take("===") || take("=="))
            return compare(left, "==", operand());
        // Where a member is missing, Jayway's != is true and the server's is false.
        if (take("!==") || take("!="))
            return "!(" + compare(left, "==", operand()) + ")";
        for (const char* relation : {"<=", ">=", "<", ">"})
            if (take(relation))
                return compare(left, relation, operand());
        if (take("in") || take("IN"))
            return membership(left);
        if (take("nin") || take("NIN"))
            return "!" + membership(left);
        if (!left.is_path)
            fail_here("a comparison");
        return take("=~") ? match(left) : "exists(" + left.text + ")";
    }

    std::string compare(const Operand& left, const std::string& relation, const Operand& right) const {
        return written(left, right) + " " + relation + " " + written(right, left);
    }

    std::string written(const Operand& value, const Operand& other) const {
        static const std::map<std::string, std::string> operations = {
            {"c", "create"}, {"u", "update"}, {"d", "delete"}, {"r", "snapshot"}};
        if (value.is_path)
            return value.text;
        if (other.type == Type::operation) {
            if (!operations.contains(value.text))
                fail("@.op is one of 'c', 'u', 'd' and 'r', never " + in_quotes(value.text));
            return json::quoted(operations.at(value.text));
        }
        if (other.is_path && other.type != Type::any && other.type != value.type)
            fail(value.text + " is compared with a " + (other.type == Type::number ? "number" : "string"));
        return value.type == Type::string ? json::quoted(value.text) : value.text;
    }

    std::string membership(const Operand& left) {
        expect("[");
        std::string text = compare(left, "==", operand());
        while (take(","))
            text += " || " + compare(left, "==", operand());
        expect("]");
        return "(" + text + ")";
    }

    // Java matches the whole text, the server any part of it.
    std::string match(const Operand& left) {
        if (left.type != Type::any && left.type != Type::string)
            fail("=~ does not apply to " + left.text.substr(2));
        expect("/");
        std::string pattern;
        for (char byte = next(); byte != '/'; byte = next()) {
            pattern += byte;
            if (byte != '\\')
                continue;
            // To the server, \b is a backspace.
            const char escaped = next();
            pattern += escaped == 'b' ? 'y' : escaped == 'B' ? 'Y' : escaped;
        }
        const std::string flags = take_while(ascii::is_letter);
        if (flags.find_first_not_of("ism") != std::string::npos)
            fail("a regular expression takes only the flags i, s and m");
        return left.text + " like_regex " + json::quoted("\\A(?:" + pattern + ")\\Z") +
               (flags.empty() ? "" : " flag " + json::quoted(flags));
    }

    Operand operand() {
        if (take("@") || take("$"))
            return path();
        if (at_string())
            return {string(), Type::string, false};
        for (const char* word : {"true", "false", "null"})
            if (take(word))
                return {word, Type::other, false};
        if (rest_.empty() || !(ascii::is_digit(rest_[0]) || rest_[0] == '-'))
            fail_here("a path or a value");
        const std::string number =
            take_while([](char c) { return ascii::is_alphanumeric(c) || c == '.' || c == '-' || c == '+'; });
        try {
            json::validate(number);
        } catch (const BadEvent&) {
            fail(in_quotes(number) + " is not a number");
        }
        return {number, Type::number, false};
    }

    Operand path() {
        const std::string_view start = rest_;
        std::string steps;
        for (std::string one = step(); !one.empty(); one = step())
            steps += one;

        if (steps == ".source.txId" || steps == ".source.lsn")
            return {"$" + steps, Type::number, true};
        if (steps == ".source.schema" || steps == ".source.table")
            return {"$" + steps, Type::string, true};
        if (steps == ".op")
            return {"$.op", Type::operation, true};
        if (steps == ".after" + member(id_column_))
            return {"$.id", Type::string, true};
        for (const std::string& payload : {".after" + member(payload_column_), std::string(".payload")})
            if (steps == payload || steps.starts_with(payload + ".") || steps.starts_with(payload + "["))
                return {"$.payload" + steps.substr(payload.size()), Type::any, true};
        throw Mistake(
            line_, "a filter cannot read @" + std::string(start.substr(0, start.size() - rest_.size())),
            "It can read @.source.txId, @.source.lsn, @.source.schema, @.source.table, @.op, @.after." +
                id_column_ + ", and what is in @.after." + payload_column_ + ".");
    }

    // Empty where the path ends.
    std::string step() {
        if (rest_.starts_with('.')) {
            next();
            const std::string name = take_while(is_name_byte);
            if (name.empty())
                fail_here("a name");
            if (rest_.starts_with('('))
                fail("the function " + name + "() is not supported");
            return member(name);
        }
        if (!rest_.starts_with('['))
            return {};
        next();
        const std::string text = at_string() ? member(string()) : "[" + take_while(ascii::is_digit) + "]";
        if (text == "[]")
            fail_here("a name in quotes or an index");
        expect("]");
        return text;
    }

    static std::string member(const std::string& name) {
        const bool is_plain =
            !name.empty() && ascii::is_letter(name[0]) && std::ranges::all_of(name, ascii::is_alphanumeric);
        return "." + (is_plain ? name : json::quoted(name));
    }

    bool at_string() {
        skip_space();
        return rest_.starts_with('\'') || rest_.starts_with('"');
    }

    // Its escapes are JSON's, and \'.
    std::string string() {
        const char quote = next();
        std::string as_json = "\"";
        for (char byte = next(); byte != quote; byte = next()) {
            const bool is_escaped = byte == '\\';
            byte = is_escaped ? next() : byte;
            as_json.append(byte == '"' || (is_escaped && byte != '\'') ? "\\" : "").push_back(byte);
        }
        try {
            Buffer out;
            json::validate(as_json += '"');
            json::write_unescaped(out, as_json);
            return std::string(out.view());
        } catch (const BadEvent&) {
            fail("the string " + as_json + " has an invalid escape or a line break");
        }
    }

    char next() {
        if (rest_.empty())
            fail("a string or a regular expression is never closed");
        return std::exchange(rest_, rest_.substr(1))[0];
    }

    std::string take_while(bool (*belongs)(char)) {
        std::string taken;
        while (!rest_.empty() && belongs(rest_[0]))
            taken += next();
        return taken;
    }

    void skip_space() {
        take_while([](char c) { return c == ' ' || c == '\t' || c == '\n'; });
    }

    bool take(std::string_view token) {
        skip_space();
        const bool found = rest_.starts_with(token);
        rest_.remove_prefix(found ? token.size() : 0);
        return found;
    }

    void expect(std::string_view token) {
        if (!take(token))
            fail_here(in_quotes(token));
    }

    [[noreturn]] void fail_here(const std::string& wanted) const {
        fail("expected " + wanted + " at " + (rest_.empty() ? "the end" : in_quotes(rest_)));
    }

    [[noreturn]] void fail(const std::string& problem) const {
        throw Mistake(
            line_, "invalid filter: " + problem,
            "Write it like \"[?(@.source.txId > 500 && @.op == 'c')]\", with ==, !=, <, <=, >, >=, =~, "
            "in, nin, !, && and ||.");
    }

    std::string_view rest_;
    int line_;
    const std::string& id_column_;
    const std::string& payload_column_;
};

} // namespace

std::string translate_filter(const Text& filter, const std::string& id_column,
                             const std::string& payload_column) {
    return Translator(filter, id_column, payload_column).filter();
}

} // namespace outbox::cli
