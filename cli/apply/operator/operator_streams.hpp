#pragma once

#include "cli/apply/node.hpp"

// The `streams` section of a Zalando postgres-operator manifest.
namespace outbox::cli {

struct OperatorTable {
    Text name;
    Text event_type;
    Text id_column;
    Text payload_column;
    Text filter; // in the operator's syntax
    std::string on_error;
    std::string dead_letter_topic;
};

// As in the operator, entries of one application and database are one stream.
struct OperatorStream {
    Text application;
    Text database;
    int batch_size = 1;
    std::vector<OperatorTable> tables;
};

void read_operator_stream(const Node& entry, std::vector<OperatorStream>& streams, Warnings& warnings);

} // namespace outbox::cli
