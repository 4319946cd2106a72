#include "sender/sinks/kafka/kafka_partitioner.hpp"

#include "common/spelling.hpp"
#include "sender/config/options.hpp"

namespace outbox {
namespace {

std::int32_t note_partitions(const rd_kafka_topic_t* topic, const void* key, std::size_t key_size,
                             std::int32_t count, void* topic_opaque, void* message_opaque) {
    *static_cast<KafkaPartitions*>(message_opaque) = {
        count, rd_kafka_msg_partitioner_random(topic, key, key_size, count, topic_opaque, message_opaque)};
    return count;
}

} // namespace

KafkaPartitioner::KafkaPartitioner(std::string_view name) : spreads_keyless_(name.ends_with("_random")) {
    if (name == "murmur2" || name == "murmur2_random")
        hash_ = rd_kafka_msg_partitioner_murmur2;
    else if (name == "fnv1a" || name == "fnv1a_random")
        hash_ = rd_kafka_msg_partitioner_fnv1a;
    else if (name == "consistent")
        hash_ = rd_kafka_msg_partitioner_consistent;
    else
        throw invalid_option("partitioner", "cannot be " + in_quotes(name), "Leave it out.");
}

std::int32_t KafkaPartitioner::choose(const Message& message, const KafkaPartitions& partitions) const {
    if (message.partition)
        return *message.partition;
    if (!message.key && spreads_keyless_)
        return partitions.available;
    const std::string_view key = message.key.value_or("");
    return hash_(nullptr, key.data(), key.size(), partitions.count, nullptr, nullptr);
}

void enable_partition_probes(rd_kafka_conf_t& conf) {
    // It exists, since the sink's defaults have topic properties.
    rd_kafka_topic_conf_set_partitioner_cb(rd_kafka_conf_get_default_topic_conf(&conf), note_partitions);
}

rd_kafka_resp_err_t probe_partitions(rd_kafka_topic_t& topic, KafkaPartitions& partitions) {
    // Without a key, the library would choose a partition by itself and send the message.
    constexpr std::string_view key = "?";
    if (rd_kafka_produce(&topic, RD_KAFKA_PARTITION_UA, 0, nullptr, 0, key.data(), key.size(), &partitions) ==
        0)
        return RD_KAFKA_RESP_ERR__IN_PROGRESS;
    const rd_kafka_resp_err_t error = rd_kafka_last_error();
    return error == RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION ? RD_KAFKA_RESP_ERR_NO_ERROR : error;
}

} // namespace outbox
