#pragma once

#include <cstdint>
#include <string_view>

#include <librdkafka/rdkafka.h>

#include "common/message.hpp"

namespace outbox {

// What librdkafka knows about a topic's partitions.
struct KafkaPartitions {
    std::int32_t count = 0;
    std::int32_t available = 0; // a random one, with a leader if possible
};

// Chooses partitions as librdkafka's partitioner of the same name does, but before the library has the
// message, so that it can wait for its partition's turn.
class KafkaPartitioner {
public:
    // Throws Error for a partitioner that may send one key to several partitions.
    explicit KafkaPartitioner(std::string_view name);

    // The message's own choice, if it has one, may be out of range.
    std::int32_t choose(const Message& message, const KafkaPartitions& partitions) const;

private:
    decltype(&rd_kafka_msg_partitioner_murmur2) hash_ = nullptr;
    bool spreads_keyless_;
};

// Sets the partitioner that probe_partitions() needs. Every other message must then name its partition.
void enable_partition_probes(rd_kafka_conf_t& conf);

// Asks for a topic's partitions without blocking, for which librdkafka has no function. This produces a
// message whose partitioner notes what it is told and names no valid partition, so it is never sent.
//
// Returns no error if `partitions` is filled, or the topic's error. RD_KAFKA_RESP_ERR__IN_PROGRESS means that
// a broker must be asked first: leave `partitions` alone until a failed delivery report has its address as
// the opaque, and then probe again.
rd_kafka_resp_err_t probe_partitions(rd_kafka_topic_t& topic, KafkaPartitions& partitions);

} // namespace outbox
