// Builds nodes from libyaml's events. The library decodes the bytes, and knows the line endings. Its own
// nodes know no merge keys, let a key appear twice, and can contain themselves.
#include "cli/apply/yaml.hpp"

#include <algorithm>
#include <map>
#include <sstream>

#include <yaml.h>

#include "common/spelling.hpp"

namespace outbox::cli {
namespace {

constexpr std::size_t deepest_nesting = 1000;

int line_of(const yaml_mark_t& mark) {
    return static_cast<int>(mark.line) + 1;
}

int line_at(std::string_view bytes, std::size_t offset) {
    return 1 + static_cast<int>(std::ranges::count(bytes.substr(0, offset), '\n'));
}

std::string text_of(const yaml_char_t* text) {
    return text != nullptr ? reinterpret_cast<const char*>(text) : "";
}

// A map's own keys win over merged ones, and earlier merges over later ones.
std::vector<Node> members_of(const std::vector<Node>& keys_and_values) {
    std::vector<Node> members;
    std::vector<Node> merged;
    std::map<std::string, int> lines;
    for (std::size_t i = 0; i + 1 < keys_and_values.size(); i += 2) {
        const Node& key = keys_and_values[i];
        Node value = keys_and_values[i + 1];
        if (key.kind != Node::Kind::scalar)
            throw Mistake(key.line, "a key must be text",
                          "If this is a template such as {{ .Values.name }}, render it first.");
        value.name = key.scalar;
        value.line = key.line;
        if (key.scalar == "<<") {
            for (const Node& item : value.items())
                merged.push_back(item);
        } else if (const auto [first, is_new] = lines.emplace(key.scalar, key.line); !is_new) {
            throw Mistake(key.line,
                          in_quotes(key.scalar) + " is already given on line " +
                              std::to_string(first->second),
                          "Remove one, or put a line of --- between two documents.");
        } else {
            members.push_back(std::move(value));
        }
    }
    for (const Node& map : merged)
        for (const Node& member : map.members())
            if (lines.emplace(member.name, member.line).second)
                members.push_back(member);
    return members;
}

class Builder {
public:
    std::vector<Node> documents;

    void take(const yaml_event_t& event) {
        const int line = line_of(event.start_mark);
        switch (event.type) {
        case YAML_DOCUMENT_START_EVENT:
            return anchors_.clear();
        case YAML_ALIAS_EVENT:
            return add_alias(line, text_of(event.data.alias.anchor));
        case YAML_SCALAR_EVENT:
            return add_scalar(line, event);
        case YAML_SEQUENCE_START_EVENT:
            return open(start(Node::Kind::list, line, text_of(event.data.sequence_start.tag)),
                        text_of(event.data.sequence_start.anchor));
        case YAML_MAPPING_START_EVENT:
            return open(start(Node::Kind::map, line, text_of(event.data.mapping_start.tag)),
                        text_of(event.data.mapping_start.anchor));
        case YAML_SEQUENCE_END_EVENT:
        case YAML_MAPPING_END_EVENT:
            return close();
        default:
            return;
        }
    }

private:
    struct Open {
        Node node;
        std::string anchor;
        std::vector<Node> children;
    };

    void add_alias(int line, const std::string& anchor) {
        if (std::ranges::find(open_, anchor, &Open::anchor) != open_.end())
            throw Mistake(line, "an alias refers to the value that contains it");
        if (!anchors_.contains(anchor))
            throw Mistake(line, "invalid YAML: there is no anchor " + in_quotes(anchor) + " above",
                          "If this is text that starts with *, put it in quotes.");
        Node node = anchors_[anchor];
        node.line = line;
        add(std::move(node), "");
    }

    void add_scalar(int line, const yaml_event_t& event) {
        const auto& scalar = event.data.scalar;
        const std::string value(reinterpret_cast<const char*>(scalar.value), scalar.length);
        const std::string tag = text_of(scalar.tag);
        if (value.find('\0') != std::string::npos)
            throw Mistake(line, "an escape in this text gives a character that cannot be stored");
        const bool is_null =
            scalar.style == YAML_PLAIN_SCALAR_STYLE && tag.empty() &&
            (value.empty() || value == "~" || value == "null" || value == "Null" || value == "NULL");
        Node node = start(is_null ? Node::Kind::null : Node::Kind::scalar, line, tag);
        if (!is_null) {
            node.scalar = value;
            node.scalar_line = line;
        }
        add(std::move(node), text_of(scalar.anchor));
    }

    static Node start(Node::Kind kind, int line, const std::string& tag) {
        if (tag.size() > 1 && (!tag.starts_with("tag:yaml.org,2002:") || tag.ends_with(":binary")))
            throw Mistake(line, "the tag " + in_quotes(tag) + " has no meaning here",
                          "Write the value itself.");
        Node node;
        node.kind = kind;
        node.line = line;
        return node;
    }

    void open(Node node, std::string anchor) {
        if (open_.size() == deepest_nesting)
            throw Mistake(node.line,
                          "values are nested more than " + std::to_string(deepest_nesting) + " deep");
        open_.push_back({std::move(node), std::move(anchor), {}});
    }

    void close() {
        auto [node, anchor, children] = std::move(open_.back());
        open_.pop_back();
        node.children = std::make_shared<std::vector<Node>>(
            node.kind == Node::Kind::map ? members_of(children) : std::move(children));
        add(std::move(node), anchor);
    }

    void add(Node node, const std::string& anchor) {
        if (!anchor.empty())
            anchors_[anchor] = node;
        if (!open_.empty())
            open_.back().children.push_back(std::move(node));
        else if (node)
            documents.push_back(std::move(node));
    }

    std::vector<Open> open_;
    std::map<std::string, Node> anchors_;
};

// The parser often stumbles some lines after what cannot be seen. Within a query, these are no mistakes.
void refuse_pasted_text(const std::string& text, int last_line) {
    constexpr std::string_view no_break_space = "\xc2\xa0";
    constexpr int reach = 3;
    std::istringstream lines(text);
    std::string line;
    for (int number = 1; number <= last_line && std::getline(lines, line); ++number) {
        if (line.starts_with("```"))
            throw Mistake(number, "invalid YAML: this is a Markdown code fence", "Remove it.");
        const std::string content = line.substr(std::min(line.find_first_not_of(' '), line.size()));
        if (number + reach >= last_line && content.starts_with('\t'))
            throw Mistake(number, "invalid YAML: this line is indented with a tab", "Use spaces.");
        if (number + reach >= last_line && line.find(no_break_space) != std::string::npos)
            throw Mistake(number, "invalid YAML: this line holds a no-break space", "Use an ordinary space.");
    }
}

[[noreturn]] void explain_failure(const yaml_parser_t& parser, const std::string& bytes) {
    if (parser.error == YAML_MEMORY_ERROR)
        throw std::bad_alloc();
    const std::string problem = parser.problem;
    if (parser.error == YAML_READER_ERROR)
        throw Mistake(line_at(bytes, parser.problem_offset), "this line cannot be read as text: " + problem,
                      "Save the file as UTF-8, without control characters.");
    // The parser notices these two only further down. The context is where they start.
    if (problem == "found unexpected end of stream" || problem == "found unexpected document indicator")
        throw Mistake(line_of(parser.context_mark), "invalid YAML: a quote is never closed");
    const int line =
        line_of(problem.starts_with("could not find") ? parser.context_mark : parser.problem_mark);
    refuse_pasted_text(bytes, line);
    throw Mistake(line, "invalid YAML: " + problem,
                  "Check the quotes and the indentation, here and just above.");
}

} // namespace

std::vector<Node> parse_yaml(const std::string& bytes) {
    // The parser would take it for the start of a key, and "kind" or "streams" would go unnoticed.
    if (const std::size_t mark = bytes.find("\n\xef\xbb\xbf"); mark != std::string::npos)
        throw Mistake(line_at(bytes, mark + 1), "this line starts with a byte-order mark",
                      "Remove it. Files that are joined with cat each bring their own.");

    yaml_parser_t parser;
    if (yaml_parser_initialize(&parser) == 0)
        throw std::bad_alloc();
    const std::unique_ptr<yaml_parser_t, void (*)(yaml_parser_t*)> parser_owner(&parser, yaml_parser_delete);
    yaml_parser_set_input_string(&parser, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    for (Builder builder;;) {
        yaml_event_t event;
        if (yaml_parser_parse(&parser, &event) == 0)
            explain_failure(parser, bytes);
        const std::unique_ptr<yaml_event_t, void (*)(yaml_event_t*)> event_owner(&event, yaml_event_delete);
        if (event.type == YAML_STREAM_END_EVENT)
            return std::move(builder.documents);
        builder.take(event);
    }
}

} // namespace outbox::cli
