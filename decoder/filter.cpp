#include "decoder/filter.hpp"

#include "common/error.hpp"
#include "common/json_text.hpp"
#include "common/spelling.hpp"
#include "common/text.hpp"
#include "pg/encoding.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "utils/jsonb.h"
#include "utils/jsonpath.h"
}

namespace outbox {
namespace {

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
std::optional<bool> evaluate(const char* document, const char* path) {
    LOCAL_FCINFO(call, 2);
    InitFunctionCallInfoData(*call, nullptr, 2, InvalidOid, nullptr, nullptr);
    call->args[0] = {DirectFunctionCall1(jsonb_in, CStringGetDatum(document)), false};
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

    // Parsing the payload is most of the cost, and only these can reach it.
    const std::string_view canonical =
        pg::call([&] { return DatumGetCString(DirectFunctionCall1(jsonpath_out, PointerGetDatum(path))); });
    const auto has = [&](std::string_view part) { return canonical.find(part) != std::string_view::npos; };
    reads_payload_ = has("payload") || has("*") || has("keyvalue");
}

bool Filter::keeps(const Event& event) {
    write_document(event);
    std::optional<bool> verdict;
    try {
        verdict = pg::call([&] {
            const std::string_view document = pg::from_utf8(document_.view(), converted_);
            return evaluate(pnstrdup(document.data(), document.size()), path_.data());
        });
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

void Filter::write_document(const Event& event) {
    const auto string_member = [&](std::string_view opening, std::string_view value) {
        document_.append(opening);
        json::write_string(document_, value);
    };
    document_.clear();
    string_member(R"({"id":)", event.id);
    string_member(R"(,"type":)", event.type);
    string_member(R"(,"op":)", op_name(event.op));
    if (event.key)
        string_member(R"(,"key":)", *event.key);
    else
        document_.append(R"(,"key":null)");

    document_.append(R"(,"headers":{)");
    for (const Header& header : event.headers) {
        string_member(&header == event.headers.data() ? "" : ",", header.name);
        string_member(":", header.value);
    }
    document_.append(R"(},"payload":)");
    document_.append(reads_payload_ && event.payload_kind == PayloadKind::json ? event.payload : "null");

    string_member(R"(,"source":{"schema":)", event.source.schema);
    string_member(R"(,"table":)", event.source.table);
    document_.append(R"(,"txId":)");
    write_integer(document_, static_cast<std::int64_t>(event.source.transaction_id));
    document_.append(R"(,"lsn":)");
    write_integer(document_, static_cast<std::int64_t>(event.position.lsn));
    document_.append("}}");
}

} // namespace outbox
