#include "bgworker/sender/sink_kinds.hpp"

#include <vector>

#include "common/spelling.hpp"

namespace outbox {

const SinkKind& find_sink_kind(std::string_view name) {
    static const std::vector<SinkKind> kinds = {};

    std::vector<std::string_view> names;
    for (const SinkKind& kind : kinds) {
        if (kind.name == name)
            return kind;
        names.push_back(kind.name);
    }
    throw unknown_name("sink kind", name, names);
}

} // namespace outbox
