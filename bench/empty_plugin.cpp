// An output plugin that does no work. It writes nothing, which shows what decoding costs the server, or
// as many blanks per change as its one option says, which adds what collecting the output costs.
#include "pg/server.hpp"

extern "C" {
#include "commands/defrem.h"
#include "replication/logical.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

PG_MODULE_MAGIC;
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): the server's name
PGDLLEXPORT void _PG_output_plugin_init(OutputPluginCallbacks* callbacks);
}

namespace {

long changes = 0;
int bytes = 0;
MemoryContext scratch = nullptr;

} // namespace

void _PG_output_plugin_init(OutputPluginCallbacks* callbacks) {
    callbacks->startup_cb = [](LogicalDecodingContext* context, OutputPluginOptions* options, bool) {
        const List* given = context->output_plugin_options;
        bytes = given != NIL ? pg_strtoint32(defGetString(linitial_node(DefElem, given))) : 0;
        options->output_type = OUTPUT_PLUGIN_BINARY_OUTPUT;
        changes = 0;
        scratch = AllocSetContextCreate(context->context, "message", ALLOCSET_DEFAULT_SIZES);
    };
    callbacks->begin_cb = [](LogicalDecodingContext*, ReorderBufferTXN*) {};
    callbacks->change_cb = [](LogicalDecodingContext* context, ReorderBufferTXN*, Relation,
                              ReorderBufferChange*) {
        ++changes;
        if (bytes == 0)
            return;
        OutputPluginPrepareWrite(context, true);
        enlargeStringInfo(context->out, bytes);
        context->out->len = bytes;
        memset(context->out->data, ' ', bytes);
        // The SQL functions leave a copy of each message in the current context.
        MemoryContext outer = MemoryContextSwitchTo(scratch);
        OutputPluginWrite(context, true);
        MemoryContextSwitchTo(outer);
        MemoryContextReset(scratch);
    };
    callbacks->commit_cb = [](LogicalDecodingContext*, ReorderBufferTXN*, XLogRecPtr) {};
    callbacks->shutdown_cb = [](LogicalDecodingContext*) { elog(NOTICE, "%ld", changes); };
}
