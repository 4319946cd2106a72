// Errors and spelling help for the SQL functions.
#include "pg/guard.hpp"

#include <algorithm>

#include "common/spelling.hpp"
#include "extension/arrays.hpp"

namespace {

std::vector<std::string_view> without_nulls(std::span<const char*> names) {
    std::vector<std::string_view> views;
    for (const char* name : names)
        if (name != nullptr)
            views.emplace_back(name);
    return views;
}

} // namespace

PG_OUTBOX_FUNCTION(outbox_fail) {
    const auto argument = [&](int i) { return PG_ARGISNULL(i) ? "" : text_to_cstring(PG_GETARG_TEXT_PP(i)); };
    const char* code = strlen(argument(0)) == 5 ? argument(0) : outbox::sqlstate::internal_error;
    // A user's mistake is not explained by a trace of the extension's own functions.
    error_context_stack = nullptr;
    ereport(ERROR, errcode(MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4])),
            errmsg_internal("%s", argument(1)), PG_ARGISNULL(2) ? 0 : errhint("%s", argument(2)));
    pg_unreachable();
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
