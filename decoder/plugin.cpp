#include "decoder/plugin.hpp"

#include <cstring>
#include <unordered_set>

#include "decoder/client_output.hpp"
#include "decoder/rows/change_reader.hpp"
#include "decoder/rows/held_events.hpp"
#include "decoder/table_cache.hpp"
#include "pg/catalog/partitions.hpp"
#include "pg/compat.hpp"
#include "pg/internals/historic_snapshot.hpp"
#include "pg/internals/reorder_buffer.hpp"
#include "pg/time.hpp"

extern "C" {
#include "catalog/partition.h"
#include "replication/logical.h"
#include "replication/origin.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

EventConsumer* relay_consumer = nullptr;

Op op_of(const ReorderBufferChange& change) {
    if (change.action == REORDER_BUFFER_CHANGE_INSERT)
        return Op::create;
    if (change.action == REORDER_BUFFER_CHANGE_UPDATE)
        return Op::update;
    return change.action == REORDER_BUFFER_CHANGE_TRUNCATE ? Op::truncate : Op::remove;
}

// The tables with rows among `relations` that are the partition, or part of it.
std::vector<Oid> leaves_of(Oid partition, std::span<const Relation> relations) {
    std::vector<Oid> leaves;
    for (const Relation relation : relations) {
        const Oid oid = RelationGetRelid(relation);
        if (relation->rd_rel->relkind == RELKIND_RELATION &&
            (oid == partition || (relation->rd_rel->relispartition && pg::call([&] {
                                      return list_member_oid(pg::partition_ancestors(oid), partition);
                                  }))))
            leaves.push_back(oid);
    }
    return leaves;
}

class Decoder {
public:
    explicit Decoder(LogicalDecodingContext* context)
        : context_(context), client_(relay_consumer == nullptr ? make_client_output(context) : nullptr),
          consumer_(client_ ? *client_ : *relay_consumer), tables_(consumer_.needs_rows()) {}

    void begin() {
        ordinal_ = 0;
        transaction_id_ = 0;
        held_.clear();
        // What the server allocates next orders the changes, and must outlast a waypoint's transactions.
        if (!client_) {
            MemoryContextReset(replay_memory_.get());
            MemoryContextSwitchTo(replay_memory_.get());
        }
    }

    void pass(Waypoint waypoint) {
        ordinal_ += waypoint.skipped_ordinals;
        if (consumer_.has_writes())
            pg::leave_decoding_for([this] { consumer_.write(); });
    }

    void decode(const ReorderBufferTXN& transaction, Relation relation, const ReorderBufferChange& change) {
        keep_client_alive();
        const pg::Scratch scratch(memory_);
        const OutboxTable* table = tables_.find(relation);
        if (table == nullptr)
            return;
        const bool wanted = note_change(transaction, *table);
        const Op op = op_of(change);
        if (table->cdc) [[unlikely]]
            held_.note_definition(*table);
        if (!table->publishes(op))
            return;
        if (table->layout) [[unlikely]]
            note_place(transaction, change);
        if (table->cdc) [[unlikely]]
            return decode_change(row_of(transaction, *table, relation, change), wanted);

        // Unwanted events count too, so that an event has one position for every consumer.
        // ChangedTable::ordinals_of() counts those that a relay has skipped.
        const Position position{transaction.end_lsn, ++ordinal_};
        if (!wanted || !consumer_.wants(position))
            return;

        OutboxRow row = row_of(transaction, *table, relation, change);
        row.position = position;
        if (op == Op::remove && relation->rd_rel->relreplident == REPLICA_IDENTITY_FULL)
            row.tuple = row.old_tuple;
        hand_over(rows_.read(row));
    }

    void decode_truncate(const ReorderBufferTXN& transaction, std::span<const Relation> relations,
                         const ReorderBufferChange& change) {
        std::unordered_set<Oid> truncated;
        for (const Relation relation : relations)
            truncated.insert(RelationGetRelid(relation));
        for (const Relation relation : relations) {
            const pg::Scratch scratch(memory_);
            const OutboxTable* table = tables_.find(relation);
            if (table == nullptr)
                continue;
            held_.note_truncate(*table);
            if (!table->publishes(Op::truncate))
                continue;
            const bool is_partition = table->leaf != table->outbox;
            if (is_partition &&
                truncated.contains(pg::call([&] { return get_partition_parent(table->leaf, true); })))
                continue;
            const bool wanted = note_change(transaction, *table);
            OutboxRow row = row_of(transaction, *table, relation, change);
            row.position = {transaction.end_lsn, ++ordinal_};
            note_place(transaction, change);
            if (!wanted || !consumer_.wants(row.position))
                continue;
            if (is_partition)
                hand_over(changes().read_truncate(row, relation, leaves_of(table->leaf, relations)));
            else
                hand_over(changes().read_truncate(row, nullptr, {}));
        }
    }

    // Says whether the transaction had events.
    bool commit(const ReorderBufferTXN& transaction) {
        if (!held_.is_empty()) [[unlikely]]
            release_held_events(transaction);
        if (ordinal_ > 0)
            place_.previous_commit = transaction.end_lsn;
        return ordinal_ > 0;
    }

private:
    bool note_change(const ReorderBufferTXN& transaction, const OutboxTable& table) {
        if (transaction_id_ == 0)
            transaction_id_ = pg::widen(transaction.xid, pg::next_xid());
        return consumer_.note_change(table, transaction_id_);
    }

    void note_place(const ReorderBufferTXN& transaction, const ReorderBufferChange& change) {
        char* origin = nullptr;
        if (transaction.origin_id != InvalidRepOriginId && transaction.origin_id != DoNotReplicateId)
            pg::call([&] { replorigin_by_oid(transaction.origin_id, true, &origin); });
        place_.origin = origin != nullptr ? origin : "";
        place_.origin_lsn = transaction.origin_lsn;
        place_.commit_time = pg::to_unix_time(transaction.xact_time.commit_time);
        place_.lsn = change.lsn;
    }

    // Without its ordinal.
    OutboxRow row_of(const ReorderBufferTXN& transaction, const OutboxTable& table, Relation relation,
                     const ReorderBufferChange& change) const {
        const Op op = op_of(change);
        const bool has_new_row = op == Op::create || op == Op::update;
        return {
            .table = table,
            .descriptor = RelationGetDescr(relation),
            .tuple = has_new_row ? pg::decoded_tuple(change.data.tp.newtuple) : nullptr,
            .from_wal = true,
            .old_tuple = op != Op::truncate ? pg::decoded_tuple(change.data.tp.oldtuple) : nullptr,
            .change = op,
            .commit_time = pg::to_unix_time(transaction.xact_time.commit_time),
            .transaction_id = transaction_id_,
            .position = {transaction.end_lsn, 0},
            .wal = &place_,
        };
    }

    void decode_change(OutboxRow row, bool wanted) {
        // The order of a shared key's events depends on all of them, also on those that the consumer has had.
        const bool may_share_key = row.table.layout && row.table.layout->key_check != KeyCheck::at_once;
        const auto is_needed = [&] { return wanted && (may_share_key || consumer_.wants(row.position)); };
        // The update may have changed the key, and then deletes the old one first.
        if (row.change == Op::update && row.old_tuple != nullptr) {
            row.position.ordinal = ++ordinal_;
            if (row.table.publishes(Op::remove) && is_needed())
                if (const StoredEvent* removal = changes().read_removal(row))
                    hand_over_change(*removal, row.table);
        }
        row.position.ordinal = ++ordinal_;
        if (is_needed())
            hand_over_change(changes().read(row), row.table);
    }

    void hand_over_change(const StoredEvent& event, const OutboxTable& table) {
        const std::optional<RowStep>& step = changes().step();
        if (step && held_.follows(table, *step))
            held_.add(event, table, *step);
        else if (consumer_.wants(event.position))
            hand_over(event);
    }

    void hand_over(const StoredEvent& event) {
        if (held_.is_empty()) [[likely]]
            consumer_.consume(event);
        else
            held_.add(event);
    }

    void release_held_events(const ReorderBufferTXN& transaction) {
        // A client confirms the position of the last message it has. At the commit's end, which the server
        // has set by now, that would give up the rest of these.
        context_->write_location = transaction.final_lsn;
        // A walsender sends no keepalive while it takes the transaction to be over.
        const bool was_at_end = std::exchange(context_->end_xact, false);
        const auto note_progress = [&] {
            pg::call([] { CHECK_FOR_INTERRUPTS(); });
            keep_client_alive();
        };
        held_.arrange(note_progress);
        while (const StoredEvent* event = held_.next()) {
            note_progress();
            if (consumer_.wants(event->position)) {
                const pg::Scratch scratch(memory_);
                consumer_.consume(*event);
            }
            pg::call([&] { pass({}); });
        }
        held_.clear();
        context_->write_location = transaction.end_lsn;
        context_->end_xact = was_at_end;
    }

    ChangeReader& changes() {
        if (!changes_reader_)
            changes_reader_ = std::make_unique<ChangeReader>();
        return *changes_reader_;
    }

    // A walsender that finds nothing to send for long would time out.
    void keep_client_alive() {
        constexpr unsigned changes_per_report = 128;
        if (++changes_ % changes_per_report == 0)
            pg::call([&] { OutputPluginUpdateProgress(context_, false); });
    }

    LogicalDecodingContext* context_;
    std::unique_ptr<EventConsumer> client_;
    EventConsumer& consumer_;
    pg::Memory memory_{"pg_outbox change", std::size_t{64} * 1024};
    pg::Memory replay_memory_{"pg_outbox replay"};
    TableCache tables_;
    RowReader rows_;
    std::unique_ptr<ChangeReader> changes_reader_;
    HeldEvents held_;
    RowChange place_;
    pg::FullXid transaction_id_ = 0;
    std::uint64_t ordinal_ = 0;
    unsigned changes_ = 0;
};

Decoder& decoder_of(LogicalDecodingContext* context) {
    return *static_cast<Decoder*>(context->output_plugin_private);
}

void on_startup(LogicalDecodingContext* context, OutputPluginOptions* options, bool /*is_init*/) {
    options->output_type = OUTPUT_PLUGIN_TEXTUAL_OUTPUT;
    pg::reorder_buffer::ignore_streamed_aborts(context);
    // An error skips the shutdown callback, but the context goes either way.
    pg::entry([&] { context->output_plugin_private = pg::make_in<Decoder>(context->context, context); });
}

void on_begin(LogicalDecodingContext* context, ReorderBufferTXN* /*transaction*/) {
    decoder_of(context).begin();
}

void on_waypoint(LogicalDecodingContext* context, ReorderBufferTXN* /*transaction*/, XLogRecPtr /*lsn*/,
                 bool /*is_transactional*/, const char* /*prefix*/, Size /*size*/, const char* message) {
    Waypoint waypoint;
    std::memcpy(&waypoint, message, sizeof waypoint);
    pg::entry([&] { decoder_of(context).pass(waypoint); });
}

void on_change(LogicalDecodingContext* context, ReorderBufferTXN* transaction, Relation relation,
               ReorderBufferChange* change) {
    pg::entry([&] { decoder_of(context).decode(*transaction, relation, *change); });
}

void on_truncate(LogicalDecodingContext* context, ReorderBufferTXN* transaction, int count,
                 Relation* relations, ReorderBufferChange* change) {
    pg::entry([&] {
        decoder_of(context).decode_truncate(*transaction, {relations, static_cast<std::size_t>(count)},
                                            *change);
    });
}

void on_commit(LogicalDecodingContext* context, ReorderBufferTXN* transaction, XLogRecPtr /*lsn*/) {
    OutputPluginUpdateProgress(context, !pg::entry([&] { return decoder_of(context).commit(*transaction); }));
}

} // namespace

void decode_into(EventConsumer& consumer) {
    relay_consumer = &consumer;
}

void set_plugin_callbacks(OutputPluginCallbacks& callbacks) {
    callbacks.startup_cb = on_startup;
    callbacks.begin_cb = on_begin;
    callbacks.change_cb = on_change;
    callbacks.truncate_cb = on_truncate;
    callbacks.commit_cb = on_commit;
    // A relay keeps all other messages from the server, or else takes this callback away.
    if (relay_consumer != nullptr)
        callbacks.message_cb = on_waypoint;
}

} // namespace outbox
