#include "decoder/plugin.hpp"

#include "decoder/client_output.hpp"
#include "decoder/row_reader.hpp"
#include "decoder/table_cache.hpp"
#include "pg/compat.hpp"
#include "pg/time.hpp"

extern "C" {
#include "replication/logical.h"
#include "utils/rel.h"
}

namespace outbox {
namespace {

EventConsumer* relay_consumer = nullptr;

Op op_of(const ReorderBufferChange& change) {
    if (change.action == REORDER_BUFFER_CHANGE_INSERT)
        return Op::create;
    return change.action == REORDER_BUFFER_CHANGE_UPDATE ? Op::update : Op::remove;
}

class Decoder {
public:
    explicit Decoder(LogicalDecodingContext* context)
        : context_(context), client_(relay_consumer == nullptr ? make_client_output(context) : nullptr),
          consumer_(client_ ? *client_ : *relay_consumer) {}

    void begin() {
        ordinal_ = 0;
        transaction_id_ = 0;
    }

    void decode(const ReorderBufferTXN& transaction, Relation relation, const ReorderBufferChange& change) {
        keep_client_alive();
        const pg::Scratch scratch(memory_);
        const OutboxTable* table = tables_.find(relation);
        if (table == nullptr)
            return;
        if (transaction_id_ == 0)
            transaction_id_ = pg::widen(transaction.xid, pg::next_xid());

        const bool wanted = consumer_.note_change(*table, transaction_id_);
        const Op op = op_of(change);
        if (!table->publishes(op))
            return;
        // Unwanted events count too, so that an event has one position for every consumer.
        const Position position{transaction.end_lsn, ++ordinal_};
        if (!wanted || !consumer_.wants(position))
            return;

        HeapTuple old_tuple = pg::decoded_tuple(change.data.tp.oldtuple);
        const bool has_whole_old_row = relation->rd_rel->relreplident == REPLICA_IDENTITY_FULL;
        HeapTuple deleted_tuple = has_whole_old_row ? old_tuple : nullptr;
        consumer_.consume(rows_.read({
            .table = *table,
            .descriptor = RelationGetDescr(relation),
            .tuple = op == Op::remove ? deleted_tuple : pg::decoded_tuple(change.data.tp.newtuple),
            .from_wal = true,
            .old_tuple = old_tuple,
            .change = op,
            .commit_time = pg::to_unix_time(transaction.xact_time.commit_time),
            .transaction_id = transaction_id_,
            .position = position,
        }));
    }

    bool transaction_had_events() const { return ordinal_ > 0; }

private:
    // A walsender that finds nothing to send for long would time out.
    void keep_client_alive() {
        constexpr unsigned changes_per_report = 128;
        if (++changes_ % changes_per_report == 0)
            pg::call([&] { OutputPluginUpdateProgress(context_, false); });
    }

    LogicalDecodingContext* context_;
    std::unique_ptr<EventConsumer> client_;
    EventConsumer& consumer_;
    pg::Memory memory_{"pg_outbox change"};
    TableCache tables_;
    RowReader rows_;
    pg::FullXid transaction_id_ = 0;
    std::uint64_t ordinal_ = 0;
    unsigned changes_ = 0;
};

Decoder& decoder_of(LogicalDecodingContext* context) {
    return *static_cast<Decoder*>(context->output_plugin_private);
}

void on_startup(LogicalDecodingContext* context, OutputPluginOptions* options, bool /*is_init*/) {
    options->output_type = OUTPUT_PLUGIN_TEXTUAL_OUTPUT;
    // An error skips the shutdown callback, but the context goes either way.
    pg::entry([&] { context->output_plugin_private = pg::make_in<Decoder>(context->context, context); });
}

void on_begin(LogicalDecodingContext* context, ReorderBufferTXN* /*transaction*/) {
    decoder_of(context).begin();
}

void on_change(LogicalDecodingContext* context, ReorderBufferTXN* transaction, Relation relation,
               ReorderBufferChange* change) {
    pg::entry([&] { decoder_of(context).decode(*transaction, relation, *change); });
}

void on_commit(LogicalDecodingContext* context, ReorderBufferTXN* /*transaction*/, XLogRecPtr /*lsn*/) {
    OutputPluginUpdateProgress(context, !decoder_of(context).transaction_had_events());
}

} // namespace

void decode_into(EventConsumer& consumer) {
    relay_consumer = &consumer;
}

void set_plugin_callbacks(OutputPluginCallbacks& callbacks) {
    callbacks.startup_cb = on_startup;
    callbacks.begin_cb = on_begin;
    callbacks.change_cb = on_change;
    callbacks.commit_cb = on_commit;
}

} // namespace outbox
