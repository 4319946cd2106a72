#pragma once

#include "pg/value_writer.hpp"

#include "extension/configuration.hpp"
#include "extension/outbox_table.hpp"

extern "C" {
#include "executor/tuptable.h"
#include "utils/reltrigger.h"
}

namespace outbox {

// A row of outbox._captures, prepared for one table or partition. Plain data, used inside pg::call().
class Capture {
public:
    // Null if the trigger belongs to no capture of this table or of a table it is a partition of.
    static const Capture* find(Relation table, const Trigger& trigger);

    // The table that was captured.
    Oid relation() const { return relation_; }
    Oid outbox() const { return outbox_; }
    bool has_operation(std::string_view operation) const;
    bool has_predicate(std::string_view kind) const;

    NullableDatum payload(TupleTableSlot* row) const;
    NullableDatum key(TupleTableSlot* row) const;

private:
    struct KeyColumn {
        int index;
        pg::ValueWriter writer;
    };

    Capture(const ConfigurationRow& row, TupleDesc descriptor);
    static std::span<const KeyColumn> key_columns(const ConfigurationRow& row, TupleDesc descriptor);

    Oid relation_;
    Oid outbox_;
    std::span<const char*> operations_;
    std::span<const char*> predicates_;
    pg::RowWriter payload_;
    std::span<const KeyColumn> key_;
};

} // namespace outbox
