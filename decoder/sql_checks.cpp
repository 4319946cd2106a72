// Lets SQL check a stream's settings with the code that will run them.
#include "decoder/event_types.hpp"
#include "decoder/filter.hpp"
#include "decoder/stored_options.hpp"
#include "decoder/topic.hpp"
#include "pg/datum.hpp"
#include "pg/encoding.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "utils/jsonb.h"
}

using namespace outbox;

namespace {

std::string_view text_argument(FunctionCallInfo fcinfo, int index) {
    return pg::call([&] { return pg::varlena_bytes(PG_GETARG_DATUM(index)); });
}

} // namespace

PG_OUTBOX_FUNCTION(outbox_matches) {
    const std::string_view event_type = text_argument(fcinfo, 0);
    bool matches = false;
    pg::for_each_element(PG_GETARG_DATUM(1), [&](Datum element) {
        // Anyone may call this, and matching takes the product of the two lengths.
        constexpr std::size_t longest = 1024;
        const std::string_view pattern = pg::varlena_bytes(element);
        CHECK_FOR_INTERRUPTS();
        matches |=
            pattern.size() <= longest && event_type.size() <= longest && glob_matches(pattern, event_type);
    });
    PG_RETURN_BOOL(matches);
}

PG_OUTBOX_FUNCTION(outbox_expand_event_type) {
    const std::string expanded =
        expand_event_type(text_argument(fcinfo, 0), parse_op(text_argument(fcinfo, 1)).value_or(Op::create));
    return pg::call([&] { return pg::text_datum(expanded); });
}

PG_OUTBOX_FUNCTION(outbox_default_format) {
    return pg::text_datum(default_format(text_argument(fcinfo, 0)));
}

PG_OUTBOX_FUNCTION(outbox_format_option_names) {
    const std::vector<std::string_view> names = format_option_names(text_argument(fcinfo, 0));
    return pg::call([&] {
        ArrayBuildState* array = initArrayResult(TEXTOID, CurrentMemoryContext, false);
        for (const std::string_view name : names)
            accumArrayResult(array, pg::text_datum(name), false, TEXTOID, CurrentMemoryContext);
        return makeArrayResult(array, CurrentMemoryContext);
    });
}

PG_OUTBOX_FUNCTION(outbox_check_format) {
    const char* options = DatumGetCString(DirectFunctionCall1(jsonb_out, PG_GETARG_DATUM(1)));
    make_format(text_argument(fcinfo, 0), read_format_options(options), text_argument(fcinfo, 2));
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_check_topic) {
    Buffer scratch;
    const TopicTemplate topic(pg::to_utf8(text_argument(fcinfo, 0), scratch), text_argument(fcinfo, 1));
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_check_filter) {
    const Filter filter{std::string(text_argument(fcinfo, 0))};
    PG_RETURN_VOID();
}
