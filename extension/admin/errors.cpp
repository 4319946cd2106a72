// Errors and spelling help for the SQL functions.
#include "pg/guard.hpp"

#include <algorithm>

#include "common/spelling.hpp"
#include "extension/arrays.hpp"
#include "pg/user_context.hpp"

namespace {

std::vector<std::string_view> without_nulls(std::span<const char*> names) {
    std::vector<std::string_view> views;
    for (const char* name : names)
        if (name != nullptr)
            views.emplace_back(name);
    return views;
}

// Null for a NULL.
const char* text_argument(FunctionCallInfo fcinfo, int number) {
    return PG_ARGISNULL(number) ? nullptr : text_to_cstring(PG_GETARG_TEXT_PP(number));
}

// Unlike RAISE, this leaves the extension's own functions out of the CONTEXT. The caller's pg::entry() puts
// error_context_stack back.
void report(int level, const char* code, const char* message, const char* hint, const char* detail) {
    if (code == nullptr || strlen(code) != 5)
        code = outbox::sqlstate::internal_error;
    error_context_stack = outbox::pg::UserContext::callbacks(nullptr);
    ereport(level, errcode(MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4])),
            errmsg_internal("%s", message != nullptr ? message : ""),
            detail != nullptr ? errdetail_internal("%s", detail) : 0,
            hint != nullptr ? errhint("%s", hint) : 0);
}

} // namespace

PG_OUTBOX_FUNCTION(outbox_fail) {
    report(ERROR, text_argument(fcinfo, 0), text_argument(fcinfo, 1), text_argument(fcinfo, 2), nullptr);
    pg_unreachable();
}

PG_OUTBOX_FUNCTION(outbox_warn) {
    report(WARNING, text_argument(fcinfo, 3), text_argument(fcinfo, 0), text_argument(fcinfo, 1),
           text_argument(fcinfo, 2));
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_notice) {
    report(NOTICE, "00000", text_argument(fcinfo, 0), text_argument(fcinfo, 1), text_argument(fcinfo, 2));
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_check_names) {
    const char* what = text_to_cstring(PG_GETARG_TEXT_PP(0));
    const auto given = outbox::array_strings(PG_GETARG_DATUM(1));
    const auto valid = without_nulls(outbox::array_strings(PG_GETARG_DATUM(2)));
    for (const char* name : given)
        if (name == nullptr || std::find(valid.begin(), valid.end(), name) == valid.end())
            throw outbox::unknown_name(what, name != nullptr ? name : "NULL", valid);
    PG_RETURN_VOID();
}

PG_OUTBOX_FUNCTION(outbox_nearest_name) {
    const char* name = text_to_cstring(PG_GETARG_TEXT_PP(0));
    const auto candidates = outbox::array_strings(PG_GETARG_DATUM(1));
    const std::string_view nearest = outbox::nearest_name(name, without_nulls(candidates));
    if (nearest.empty())
        PG_RETURN_NULL();
    PG_RETURN_TEXT_P(cstring_to_text_with_len(nearest.data(), static_cast<int>(nearest.size())));
}
