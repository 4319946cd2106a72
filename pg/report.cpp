#include "pg/report.hpp"

#include <algorithm>

#include "common/error.hpp"
#include "common/text.hpp"
#include "pg/guard.hpp"
#include "pg/values/encoding.hpp"

namespace outbox::pg {

void report(int level, const std::string& message, const std::string& hint) {
    call([&] {
        ereport(level, errmsg_internal("%s", message.c_str()), hint.empty() ? 0 : errhint("%s", hint.c_str()),
                errhidecontext(true));
    });
}

std::string printable(std::string_view utf8) {
    std::string text(utf8);
    std::replace(text.begin(), text.end(), '\0', '?');
    if (is_utf8(text)) {
        Buffer converted;
        try {
            return std::string(from_utf8(text, converted));
        } catch (const BadEvent&) {
            // The database's encoding lacks some character: keep the ASCII.
        }
    }
    std::replace_if(
        text.begin(), text.end(), [](char byte) { return IS_HIGHBIT_SET(byte); }, '?');
    return text;
}

} // namespace outbox::pg
