#include "cli/apply/publisher/definition.hpp"

#include "common/spelling.hpp"

namespace outbox::cli {
namespace {

// A member's name is an SQL identifier in the publisher's query.
constexpr std::size_t longest_name = 63;
// With aliases, a few lines of YAML can stand for any number of elements.
constexpr int most_elements = 10'000;
constexpr int deepest_section = 32;

class Reader {
public:
    std::vector<Element> read(const Node& list, int depth) {
        std::vector<Element> elements;
        for (const Node& item : list.items()) {
            if (item.kind != Node::Kind::map) {
                add(elements, column(item));
                continue;
            }
            for (const Node& member : item.members())
                add(elements, section(item.required(member.name), depth + 1));
        }
        if (elements.empty())
            throw Mistake(list.line, in_quotes(list.name) + " is empty");
        return elements;
    }

private:
    static Element column(const Node& item) {
        if (item.kind == Node::Kind::list || !item.text())
            throw Mistake(item.line,
                          "an entry of " + in_quotes(item.name) + " is neither a column nor a section",
                          "Write a column's name, or a section's name and a colon with a list under it.");
        return {item.text(), {}, false};
    }

    Element section(const Node& node, int depth) {
        if (node.name.empty() || node.name.size() > longest_name)
            throw Mistake(node.line, "the name of a section must have 1 to 63 bytes");
        if (depth > deepest_section)
            throw Mistake(node.line,
                          "sections are nested more than " + std::to_string(deepest_section) + " deep");
        return {{node.name, node.line}, read(node, depth), false};
    }

    void add(std::vector<Element>& siblings, Element element) {
        const Text& name = element.name;
        if (++count_ > most_elements)
            throw Mistake(name.line, "\"definition\" has more than " + std::to_string(most_elements) +
                                         " columns and sections");
        for (const Element& sibling : siblings)
            if (sibling.name.value == name.value)
                throw Mistake(name.line, in_quotes(name.value) + " is defined twice",
                              "It is also on line " + std::to_string(sibling.name.line) + ".");
        siblings.push_back(std::move(element));
    }

    int count_ = 0;
};

void collect(std::vector<Element>& elements, std::vector<Element*>& sections,
             std::vector<Element*>& columns) {
    for (Element& element : elements) {
        (element.is_section() ? sections : columns).push_back(&element);
        collect(element.members, sections, columns);
    }
}

// False if none has that name.
bool make_arrays(const std::vector<Element*>& candidates, const std::string& name) {
    bool is_found = false;
    for (Element* element : candidates)
        if (element->name.value == name)
            element->is_array = is_found = true;
    return is_found;
}

} // namespace

std::vector<Element> read_definition(const Node& business_object) {
    std::vector<Element> definition = Reader().read(business_object.required("definition"), 0);
    std::vector<Element*> sections;
    std::vector<Element*> columns;
    collect(definition, sections, columns);
    for (const Text& array : business_object["arrayElements"].texts()) {
        if (make_arrays(sections, array.value) || make_arrays(columns, array.value))
            continue;
        std::vector<std::string_view> names;
        for (const Element* element : sections.empty() ? columns : sections)
            names.emplace_back(element->name.value);
        throw Mistake(array.line, unknown_name(sections.empty() ? "column" : "section", array.value, names));
    }
    return definition;
}

} // namespace outbox::cli
