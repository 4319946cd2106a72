#include "sender/sinks/sink_kinds.hpp"

#include <vector>

#include "common/spelling.hpp"

namespace outbox {

SinkKind find_sink_kind(std::string_view name) {
    struct Row {
        std::string_view name;
        SinkKind (*kind)();
    };
#define ROW(kind, ...) Row{#kind, kind##_sink_kind},
    std::vector<std::string_view> names;
    for (const Row& row : {PG_OUTBOX_SINKS(ROW)}) {
        if (row.name == name)
            return row.kind();
        names.push_back(row.name);
    }
#undef ROW
    throw unknown_name("sink kind", name, names);
}

} // namespace outbox
