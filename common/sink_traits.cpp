#include "common/sink_traits.hpp"

#include <array>
#include <vector>

#include "common/spelling.hpp"

namespace outbox {
namespace {

#define TRAITS(kind, ...) SinkTraits{.name = #kind, __VA_ARGS__},
constexpr std::array sinks = {PG_OUTBOX_SINKS(TRAITS)};
#undef TRAITS

std::vector<std::string_view> names_with(bool (*has_trait)(const SinkTraits&)) {
    std::vector<std::string_view> names;
    for (const SinkTraits& sink : sinks)
        if (has_trait(sink))
            names.push_back(sink.name);
    return names;
}

} // namespace

const SinkTraits& find_sink_traits(std::string_view name) {
    if (name == plugin_traits.name)
        return plugin_traits;
    for (const SinkTraits& sink : sinks)
        if (sink.name == name)
            return sink;
    throw unknown_name("sink kind", name, names_with([](const SinkTraits&) { return true; }));
}

std::string sink_kinds_with(bool (*has_trait)(const SinkTraits&)) {
    const std::vector<std::string_view> names = names_with(has_trait);
    std::string text;
    for (std::size_t i = 0; i < names.size(); ++i)
        text.append(i == 0 ? "" : i + 1 < names.size() ? ", " : " or ").append(names[i]);
    return text;
}

} // namespace outbox
