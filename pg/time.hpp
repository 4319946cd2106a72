#pragma once

#include "pg/server.hpp"

#include <array>
#include <cstdint>
#include <ctime>
#include <string>

extern "C" {
#include "common/int.h"
#include "datatype/timestamp.h"
}

// Events count microseconds from 1970, the server from 2000. The infinities stay what they are.
namespace outbox::pg {

inline constexpr std::int64_t epoch_offset = (POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE) * USECS_PER_DAY;

inline std::int64_t to_unix_time(TimestampTz time) {
    int64 shifted = 0;
    if (TIMESTAMP_NOT_FINITE(time))
        return time;
    return pg_add_s64_overflow(time, epoch_offset, &shifted) ? DT_NOEND : shifted;
}

inline TimestampTz from_unix_time(std::int64_t time) {
    return TIMESTAMP_NOT_FINITE(time) ? time : time - epoch_offset;
}

// For messages: 2024-05-17 09:30:00 UTC.
inline std::string utc_text(TimestampTz time) {
    const std::time_t seconds = to_unix_time(time) / USECS_PER_SEC;
    std::tm parts{};
    gmtime_r(&seconds, &parts);
    std::array<char, 32> text{};
    return {text.data(), std::strftime(text.data(), text.size(), "%F %T UTC", &parts)};
}

} // namespace outbox::pg
