#pragma once

#include <librdkafka/rdkafka.h>

namespace outbox {

// Makes the threads of the producer that `conf` is for fit to run beside a database: their faults reach
// our handler.
void tame_kafka_threads(rd_kafka_conf_t& conf);

} // namespace outbox
