// Only the sender knows what options a sink takes and can read a descriptor set, so SQL asks it.
#include <chrono>

#include "common/error.hpp"
#include "common/frames.hpp"
#include "extension/admin/caller.hpp"
#include "pg/guard.hpp"
#include "pg/query.hpp"
#include "pg/report.hpp"
#include "pg/sender_process.hpp"
#include "pg/values/datum.hpp"
#include "pg/values/encoding.hpp"
#include "pg/values/value_writer.hpp"

extern "C" {
#include "storage/latch.h"
#include "utils/jsonb.h"
#include "utils/wait_event.h"
}

using namespace outbox;

namespace {

constexpr std::chrono::seconds longest_check{30};

// Nothing if it does not answer in time.
std::optional<std::string> ask_sender(const std::vector<std::string>& arguments,
                                      const frames::Configure& configure,
                                      std::chrono::milliseconds patience) {
    Buffer frame;
    frames::write(frame, configure);
    std::string_view request = frame.view();
    const pg::SenderProcess sender(arguments);
    const auto deadline = std::chrono::steady_clock::now() + patience;
    Buffer answer;
    for (request.remove_prefix(sender.write(request)); sender.read(answer);
         request.remove_prefix(sender.write(request))) {
        if (std::chrono::steady_clock::now() > deadline)
            return std::nullopt;
        pg::call([&] {
            const int events = WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH | WL_SOCKET_READABLE |
                               (request.empty() ? 0 : WL_SOCKET_WRITEABLE);
            WaitLatchOrSocket(MyLatch, events, sender.socket(), 100, PG_WAIT_EXTENSION);
            ResetLatch(MyLatch);
            CHECK_FOR_INTERRUPTS();
        });
    }
    if (answer.empty())
        throw Error(sqlstate::system_error,
                    "pg_outbox_sender " + arguments.front() + " ended without an answer",
                    "The server log may say why.");
    return pg::printable(answer.view());
}

// Raises the sender's error, or returns the public options.
std::string verdict_on(const frames::Configure& configure) {
    const std::optional<std::string> answer = ask_sender({"--check"}, configure, longest_check);
    if (!answer)
        throw Error(sqlstate::system_error, "pg_outbox_sender --check did not answer in time");
    const std::vector<pg::Row> rows = pg::query("SELECT CASE WHEN answer ? 'error' THEN outbox._fail(answer "
                                                "#>> '{error,sqlstate}', answer #>> '{error,message}', "
                                                "nullif(answer #>> '{error,hint}', '')) END, answer -> "
                                                "'public_options' AS options FROM CAST($1 AS jsonb) answer",
                                                {answer});
    return rows.at(0)["options"].text();
}

} // namespace

PG_OUTBOX_FUNCTION(outbox_check_sink) {
    require_superuser(fcinfo);
    const std::string_view kind = pg::varlena_bytes(PG_GETARG_DATUM(0));
    const char* options = DatumGetCString(DirectFunctionCall1(jsonb_out, PG_GETARG_DATUM(1)));

    Buffer kind_scratch;
    Buffer options_scratch;
    const std::string shown = verdict_on({.stream = "",
                                          .kind = pg::to_utf8(kind, kind_scratch),
                                          .options = pg::to_utf8(options, options_scratch)});
    return pg::call([&] { return DirectFunctionCall1(jsonb_in, CStringGetDatum(shown.c_str())); });
}

// They are any stream owner's, so the process that reads them is given none of the sink's secrets.
PG_OUTBOX_FUNCTION(outbox_check_body_options) {
    require_superuser(fcinfo);
    const char* options = DatumGetCString(DirectFunctionCall1(jsonb_out, PG_GETARG_DATUM(0)));
    Buffer scratch;
    verdict_on({.stream = "", .kind = "", .options = "", .body_options = pg::to_utf8(options, scratch)});
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_try_sink) {
    require_superuser(fcinfo);
    std::array<Buffer, 3> scratch;
    const auto argument = [&](std::size_t number) {
        return pg::to_utf8(pg::varlena_bytes(PG_GETARG_DATUM(number)), scratch.at(number));
    };
    const std::optional<std::string> answer = ask_sender(
        {"--test", std::string(argument(2))}, {.stream = "", .kind = argument(0), .options = argument(1)},
        std::chrono::milliseconds(PG_GETARG_INT32(3)));
    if (!answer)
        PG_RETURN_NULL();
    return pg::call([&] { return pg::text_datum(*answer); });
}
