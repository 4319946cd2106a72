#include "decoder/filter.hpp"

#include "common/error.hpp"
#include "common/limits.hpp"
#include "common/spelling.hpp"
#include "pg/guard.hpp"
#include "pg/memory_limit.hpp"

extern "C" {
#include "utils/jsonb.h"
#include "utils/jsonpath.h"
}

namespace outbox {
namespace {

// What the document and the evaluation may take together. like_regex takes four bytes for each of a string.
std::size_t memory_allowed_for(const Event& event) {
    return 64 * limits::mebibyte + 5 * event.payload.size();
}

bool is_predicate(JsonPath* path) {
    JsonPathItem root;
    jspInit(&root, path);
    switch (root.type) {
    case jpiAnd:
    case jpiOr:
    case jpiNot:
    case jpiIsUnknown:
    case jpiEqual:
    case jpiNotEqual:
    case jpiLess:
    case jpiGreater:
    case jpiLessOrEqual:
    case jpiGreaterOrEqual:
    case jpiExists:
    case jpiStartsWith:
    case jpiLikeRegex:
    case jpiBool:
        return !jspHasNext(&root);
    default:
        return false;
    }
}

// Nothing where the predicate is unknown, which is what an error inside a comparison gives.
std::optional<bool> match(const char* document, const char* path) {
    LOCAL_FCINFO(call, 2);
    InitFunctionCallInfoData(*call, nullptr, 2, InvalidOid, nullptr, nullptr);
    call->args[0] = {PointerGetDatum(document), false};
    call->args[1] = {PointerGetDatum(path), false};
    const Datum result = jsonb_path_match_opr(call);
    return call->isnull ? std::nullopt : std::optional(DatumGetBool(result));
}

// Parsing and matching hold nothing but memory, so these errors need no rollback.
bool is_fault_of_event(int code) {
    const int category = ERRCODE_TO_CATEGORY(code);
    return category == ERRCODE_DATA_EXCEPTION || category == ERRCODE_PROGRAM_LIMIT_EXCEEDED ||
           code == ERRCODE_FEATURE_NOT_SUPPORTED || code == ERRCODE_UNDEFINED_OBJECT;
}

} // namespace

Filter::Filter(const std::string& text) {
    JsonPath* path = pg::call(
        [&] { return DatumGetJsonPathP(DirectFunctionCall1(jsonpath_in, CStringGetDatum(text.c_str()))); });
    if (!is_predicate(path))
        throw Error(
            sqlstate::invalid_parameter_value, "filter " + in_quotes(text) + " is not a predicate",
            "Write a condition such as $.payload.total > 100 or exists($.payload ? (@.vip == true)).");
    path_.assign(reinterpret_cast<const char*>(path), VARSIZE(path));
    names_ = members_named_in(
        pg::call([&] { return DatumGetCString(DirectFunctionCall1(jsonpath_out, PointerGetDatum(path))); }));
}

bool Filter::keeps(const Event& event) {
    std::optional<bool> verdict;
    try {
        verdict = evaluate(event);
    } catch (const pg::ServerError& error) {
        if (!is_fault_of_event(error.data()->sqlerrcode))
            throw;
        // The server's own message may quote the payload.
        throw BadEvent(std::string("filter failed with SQLSTATE ") +
                       unpack_sql_state(error.data()->sqlerrcode));
    }
    if (!verdict)
        throw BadEvent(
            "filter is neither true nor false: a value has the wrong type, or a strict path is missing");
    return *verdict;
}

std::optional<bool> Filter::evaluate(const Event& event) {
    const pg::Scratch scratch(memory_);
    const std::size_t allowed = memory_allowed_for(event);
    Buffer document;
    write_filter_document(document, event, names_, allowed);

    // The server keeps every item that a step yields until the end. A path that searches one array for each
    // element of another thus takes the product of their lengths, which no check of the payload can foresee.
    const pg::MemoryLimit limit(memory_.get(), allowed - document.size());
    try {
        return pg::call([&] { return match(document.data(), path_.data()); });
    } catch (const pg::ServerError& error) {
        if (pg::MemoryLimit::caused(error))
            refuse_filter_memory();
        throw;
    }
}

} // namespace outbox
