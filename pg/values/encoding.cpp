#include "pg/guard.hpp"

#include "common/byte_block.hpp"
#include "common/error.hpp"
#include "common/text.hpp"
#include "pg/values/encoding.hpp"

extern "C" {
#include "access/xact.h"
#include "catalog/pg_conversion.h"
#include "catalog/pg_namespace.h"
#include "mb/pg_wchar.h"
}

namespace outbox::pg {
namespace {

constexpr const char* untranslatable_character = "22P05";

FmgrInfo to_utf8_function;
FmgrInfo from_utf8_function;

bool is_ascii(std::string_view text) {
    const char* end = text.data() + text.size();
    return find_non_ascii(text.data(), end) == end;
}

// Only the server's own conversions: which one is the default otherwise depends on search_path.
bool find_conversion(FmgrInfo& function, int from, int to) {
    if (OidIsValid(function.fn_oid) || !IsTransactionState())
        return OidIsValid(function.fn_oid);
    const Oid found = FindDefaultConversion(PG_CATALOG_NAMESPACE, from, to);
    if (OidIsValid(found))
        fmgr_info_cxt(found, &function, TopMemoryContext);
    return OidIsValid(found);
}

std::string_view convert(FmgrInfo& function, int from, int to, std::string_view text, Buffer& scratch) {
    scratch.clear();
    char* target = scratch.room(text.size() * MAX_CONVERSION_GROWTH + 1);
    const auto size = static_cast<int32>(text.size());
    const bool converted = call([&] {
        const Datum no_error = BoolGetDatum(true);
        return find_conversion(function, from, to) &&
               DatumGetInt32(FunctionCall6(&function, Int32GetDatum(from), Int32GetDatum(to),
                                           PointerGetDatum(text.data()), PointerGetDatum(target),
                                           Int32GetDatum(size), no_error)) == size;
    });
    if (!converted)
        throw BadEvent(std::string("text holds a character of encoding ") + pg_encoding_to_char(from) +
                           " that has no equivalent in " + pg_encoding_to_char(to),
                       untranslatable_character);
    scratch.advance(strlen(target));
    return scratch.view();
}

} // namespace

void prepare_conversions() {
    call([] {
        find_conversion(to_utf8_function, GetDatabaseEncoding(), PG_UTF8);
        find_conversion(from_utf8_function, PG_UTF8, GetDatabaseEncoding());
    });
}

std::string_view to_utf8(std::string_view server_text, Buffer& scratch) {
    const int encoding = GetDatabaseEncoding();
    if (encoding == PG_UTF8 || is_ascii(server_text))
        return server_text;
    if (encoding != PG_SQL_ASCII)
        return convert(to_utf8_function, encoding, PG_UTF8, server_text, scratch);
    if (!is_utf8(server_text))
        throw BadEvent("text in a SQL_ASCII database is not valid UTF-8", untranslatable_character);
    return server_text;
}

std::string_view from_utf8(std::string_view utf8_text, Buffer& scratch) {
    const int encoding = GetDatabaseEncoding();
    if (is_ascii(utf8_text))
        return utf8_text;
    if (encoding != PG_UTF8 && encoding != PG_SQL_ASCII)
        return convert(from_utf8_function, PG_UTF8, encoding, utf8_text, scratch);
    if (!is_utf8(utf8_text))
        throw BadEvent("text is not valid UTF-8", untranslatable_character);
    return utf8_text;
}

std::string utf8_copy(std::string_view server_text) {
    Buffer scratch;
    return std::string(to_utf8(server_text, scratch));
}

} // namespace outbox::pg
