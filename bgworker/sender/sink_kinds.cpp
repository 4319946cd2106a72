#include "bgworker/sender/sink_kinds.hpp"

#include <vector>

#include "bgworker/sender/sinks/connection_tests.hpp"
#include "bgworker/sender/sinks/file.hpp"
#include "bgworker/sender/sinks/http.hpp"
#include "bgworker/sender/sinks/kafka.hpp"
#include "bgworker/sender/sinks/nakadi.hpp"
#include "bgworker/sender/sinks/sqs.hpp"
#include "common/spelling.hpp"

namespace outbox {

const SinkKind& find_sink_kind(std::string_view name) {
    static const std::vector<SinkKind> kinds = {
        {"file", check_file_sink, make_file_sink, connection_test::try_file},
        http_sink_kind(),
        {"kafka", check_kafka_sink, make_kafka_sink, connection_test::try_kafka},
        nakadi_sink_kind(),
        sqs_sink_kind(),
    };

    std::vector<std::string_view> names;
    for (const SinkKind& kind : kinds) {
        if (kind.name == name)
            return kind;
        names.push_back(kind.name);
    }
    throw unknown_name("sink kind", name, names);
}

} // namespace outbox
