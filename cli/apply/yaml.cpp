// Builds nodes from yaml-cpp's events. Its own nodes know no merge keys, let a key appear twice, and can
// contain themselves.
#include "cli/apply/yaml.hpp"

#include <algorithm>
#include <map>
#include <sstream>

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include "common/spelling.hpp"
#include "common/text.hpp"

namespace outbox::cli {
namespace {

using YAML::anchor_t;
using YAML::Mark;
using Style = YAML::EmitterStyle::value;

int line_of(const Mark& mark) {
    return mark.line + 1;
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

class Builder : public YAML::EventHandler {
public:
    std::vector<Node> documents;
    int last_scalar_line = 0;

    void read(const std::string& text) {
        // yaml-cpp lets a quote stay open if the file ends with a line break.
        std::istringstream input(text + "#");
        YAML::Parser parser(input);
        while (parser.HandleNextDocument(*this)) {
        }
    }

private:
    struct Open {
        Node node;
        anchor_t anchor;
        std::vector<Node> children;
    };

    void OnDocumentStart(const Mark& mark) override {
        // At a stray comma, yaml-cpp finds empty documents for ever.
        if (std::exchange(document_start_, mark.pos) == mark.pos)
            throw Mistake(line_of(mark), "invalid YAML: a document cannot start like this");
        anchors_.clear();
    }
    void OnDocumentEnd() override {}

    void OnNull(const Mark& mark, anchor_t anchor) override {
        add(start(Node::Kind::null, mark, "?"), anchor);
    }

    void OnAlias(const Mark& mark, anchor_t anchor) override {
        if (!anchors_.contains(anchor))
            throw Mistake(line_of(mark), "an alias refers to the value that contains it");
        Node node = anchors_[anchor];
        node.line = line_of(mark);
        add(std::move(node), YAML::NullAnchor);
    }

    void OnScalar(const Mark& mark, const std::string& tag, anchor_t anchor,
                  const std::string& value) override {
        if (value.find('\0') != std::string::npos || !is_utf8(value))
            throw Mistake(line_of(mark), "an escape in this text gives a character that cannot be stored");
        Node node = start(Node::Kind::scalar, mark, tag);
        node.scalar = value;
        node.scalar_line = last_scalar_line = node.line;
        add(std::move(node), anchor);
    }

    void OnSequenceStart(const Mark& mark, const std::string& tag, anchor_t anchor, Style) override {
        open_.push_back({start(Node::Kind::list, mark, tag), anchor, {}});
    }
    void OnMapStart(const Mark& mark, const std::string& tag, anchor_t anchor, Style) override {
        open_.push_back({start(Node::Kind::map, mark, tag), anchor, {}});
    }
    void OnSequenceEnd() override { close(); }
    void OnMapEnd() override { close(); }

    static Node start(Node::Kind kind, const Mark& mark, const std::string& tag) {
        if (tag.size() > 1 && (!tag.starts_with("tag:yaml.org,2002:") || tag.ends_with(":binary")))
            throw Mistake(line_of(mark), "the tag " + in_quotes(tag) + " has no meaning here",
                          "Write the value itself.");
        Node node;
        node.kind = kind;
        node.line = line_of(mark);
        return node;
    }

    void close() {
        auto [node, anchor, children] = std::move(open_.back());
        open_.pop_back();
        node.children = std::make_shared<std::vector<Node>>(
            node.kind == Node::Kind::map ? members_of(children) : std::move(children));
        add(std::move(node), anchor);
    }

    void add(Node node, anchor_t anchor) {
        if (anchor != YAML::NullAnchor)
            anchors_[anchor] = node;
        if (!open_.empty())
            open_.back().children.push_back(std::move(node));
        else if (node)
            documents.push_back(std::move(node));
    }

    std::vector<Open> open_;
    std::map<anchor_t, Node> anchors_;
    int document_start_ = -1;
};

// The parser notices only at the end. With the quote closed there, the last scalar is the open one.
int line_of_open_quote(const std::string& text, int fallback) {
    for (const char* closing : {"\"\n", "'\n"}) {
        try {
            Builder builder;
            builder.read(text + closing);
            return builder.last_scalar_line;
        } catch (const std::runtime_error&) {
        }
    }
    return fallback;
}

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

} // namespace

std::vector<Node> parse_yaml(const std::string& text) {
    try {
        Builder builder;
        builder.read(text);
        return std::move(builder.documents);
    } catch (const YAML::Exception& error) {
        const int line = std::min(line_of(error.mark), static_cast<int>(std::ranges::count(text, '\n')));
        if (error.msg == YAML::ErrorMsg::EOF_IN_SCALAR)
            throw Mistake(line_of_open_quote(text, line), "invalid YAML: a quote is never closed");
        refuse_pasted_text(text, line);
        throw Mistake(line, "invalid YAML: " + error.msg,
                      "Check the quotes and the indentation, here and just above.");
    }
}

} // namespace outbox::cli
