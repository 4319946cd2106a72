#include "pg/cluster_copy.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "common/error.hpp"
#include "pg/guard.hpp"

extern "C" {
#include "access/xlog.h"
#include "storage/fd.h"
#include "utils/timestamp.h"
}

namespace outbox::pg::cluster_copy {
namespace {

namespace fs = std::filesystem;

constexpr const char* pending_file = "pg_outbox.copying";
constexpr const char* final_file = "pg_outbox.copied";

// Every process inherits it from the postmaster.
std::optional<TimestampTz> verdict;

fs::path path_of(const char* name) {
    return fs::path(DataDir) / name;
}

std::optional<TimestampTz> read_time(const char* name) {
    TimestampTz time = 0;
    std::ifstream file(path_of(name));
    return file >> time ? std::optional(time) : std::nullopt;
}

// Recovery has not begun, so a crash in the middle only makes the next start write it again.
void write_pending(TimestampTz time) {
    const fs::path path = path_of(pending_file);
    if (!(std::ofstream(path) << time << '\n' << std::flush))
        throw Error(sqlstate::system_error, "could not write file \"" + path.string() + "\"",
                    "pg_outbox notes there that this cluster is a copy. Check the disk's free space.");
    call([&] {
        fsync_fname(path.c_str(), false);
        fsync_fname(DataDir, true);
    });
}

} // namespace

void detect() {
    verdict = read_time(final_file);
    if (fs::exists(path_of(STANDBY_SIGNAL_FILE)))
        fs::remove(path_of(pending_file));
    else if (fs::exists(path_of(BACKUP_LABEL_FILE)) || fs::exists(path_of(RECOVERY_SIGNAL_FILE)))
        write_pending(std::max(GetCurrentTimestamp(), verdict.value_or(0) + 1));
    verdict = std::max(verdict, read_time(pending_file));
}

void note_end_of_recovery() {
    const fs::path pending = path_of(pending_file);
    const fs::path final = path_of(final_file);
    if (fs::exists(pending))
        call([&] { durable_rename(pending.c_str(), final.c_str(), LOG); });
}

std::optional<TimestampTz> copied_at() {
    return verdict;
}

} // namespace outbox::pg::cluster_copy
