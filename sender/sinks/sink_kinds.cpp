#include "sender/sinks/sink_kinds.hpp"

#include <vector>

#include "common/spelling.hpp"
#include "sender/sinks/connection_tests.hpp"
#include "sender/sinks/file/file.hpp"
#include "sender/sinks/http/http.hpp"
#include "sender/sinks/kafka/kafka.hpp"
#include "sender/sinks/nakadi/nakadi.hpp"
#include "sender/sinks/sqs/sqs.hpp"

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
