#pragma once

#include "pg/server.hpp"

#include <cstdint>
#include <span>
#include <type_traits>

extern "C" {
#include "executor/spi.h"
#include "executor/tuptable.h"
}

// Runs a query and hands over its rows one by one, so that none is stored. Everything here runs inside
// pg::call(), as the role that the query is for.
namespace outbox {

// A capture sees every row of its table, so reading them back ignores FORCE ROW LEVEL SECURITY.
enum class RowSecurity : std::uint8_t { applies, spares_owner };

// Plain data. Its plan lasts as long as the memory context that it was made in.
class PreparedQuery {
public:
    PreparedQuery(const char* text, std::span<Oid> parameter_types, RowSecurity row_security);

    // Takes the locks that running it needs. Fails if it could not run at commit.
    void lock_tables() const;

    // Under the active snapshot. `visit` runs in a memory context that is emptied after each row.
    template <typename Visit>
    void for_each_row(const NullableDatum* parameters, Visit visit) const {
        run(parameters, true, call_visitor<Visit>, &visit);
    }

    // The same under a snapshot of its own, for a query that may lock rows.
    template <typename Visit>
    void for_each_locked_row(Visit visit) const {
        run(nullptr, false, call_visitor<Visit>, &visit);
    }

private:
    using Visitor = void (*)(TupleTableSlot*, void* closure);

    template <typename Visit>
    static void call_visitor(TupleTableSlot* row, void* closure) {
        (*static_cast<Visit*>(closure))(row);
    }
    void run(const NullableDatum* parameters, bool read_only, Visitor visitor, void* closure) const;

    SPIPlanPtr plan_;
    RowSecurity row_security_;
};

// Gives a row of "SELECT * FROM table" the table's own layout. `row`, a virtual slot, then views `selected`.
void store_as_table_row(TupleTableSlot* selected, TupleTableSlot* row);

} // namespace outbox
