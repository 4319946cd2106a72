#include "pg/values/type_output.hpp"

#include <utility>

#include "pg/run_as.hpp"

extern "C" {
#include "access/transam.h"
#include "catalog/pg_type.h"
#include "pgtime.h"
#include "utils/bytea.h"
#include "utils/float.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
}

namespace outbox::pg {
namespace {

template <typename T>
class Override {
public:
    Override(T& variable, std::type_identity_t<T> value)
        : variable_(variable), saved_(std::exchange(variable, value)) {}
    Override(const Override&) = delete;
    Override& operator=(const Override&) = delete;
    ~Override() { variable_ = saved_; }

private:
    T& variable_;
    T saved_;
};

bool reads_path_or_locale(Oid type) {
    switch (type) {
    case REGCLASSOID:
    case REGCOLLATIONOID:
    case REGCONFIGOID:
    case REGDICTIONARYOID:
    case REGOPERATOROID:
    case REGOPEROID:
    case REGPROCEDUREOID:
    case REGPROCOID:
    case REGTYPEOID:
        return true;
    default:
        // A user's range may be over anything, money included.
        return type >= FirstNormalObjectId && (type_is_range(type) || type_is_multirange(type));
    }
}

} // namespace

TypeOutput::TypeOutput(Oid type, MemoryContext memory) : reads_path_or_locale_(reads_path_or_locale(type)) {
    Oid function = InvalidOid;
    bool is_varlena = false;
    getTypeOutputInfo(type, &function, &is_varlena);
    fmgr_info_cxt(function, &function_, memory);
}

const char* TypeOutput::text(Datum value) {
    if (!reads_path_or_locale_)
        return text_with_default_styles(value);

    // After an error, the transaction's abort restores these.
    const int level = NewGUCNestLevel();
    override_setting("search_path", "pg_catalog");
    override_setting("lc_monetary", "C");
    const char* result = text_with_default_styles(value);
    AtEOXact_GUC(true, level);
    return result;
}

// These settings are plain variables. Setting them by name would cost more than the rest of a row.
const char* TypeOutput::text_with_default_styles(Datum value) {
    static pg_tz* const utc = pg_tzset("GMT");
    const Override zone(session_timezone, utc);
    const Override date_style(DateStyle, USE_ISO_DATES);
    const Override date_order(DateOrder, DATEORDER_MDY);
    const Override interval_style(IntervalStyle, INTSTYLE_POSTGRES);
    const Override float_digits(extra_float_digits, 1);
    const Override bytes(bytea_output, BYTEA_OUTPUT_HEX);
    const Override quoting(quote_all_identifiers, false);
    return call([&] { return OutputFunctionCall(&function_, value); });
}

} // namespace outbox::pg
