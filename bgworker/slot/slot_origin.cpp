#include "bgworker/slot/slot_origin.hpp"

#include <filesystem>
#include <fstream>

#include <sys/stat.h>

#include "pg/guard.hpp"

extern "C" {
#include "access/xlog.h"
#include "storage/fd.h"
}

namespace outbox::slot {
namespace {

namespace fs = std::filesystem;

fs::path slots_directory() {
    return fs::path(DataDir) / "pg_replslot";
}

fs::path mark_of(const std::string& name) {
    return slots_directory() / name / "pg_outbox";
}

std::optional<ino_t> inode_of(const std::string& name) {
    struct stat status {};
    if (stat((slots_directory() / name).c_str(), &status) != 0)
        return std::nullopt;
    return status.st_ino;
}

std::optional<Origin> read_mark(const std::string& name) {
    Origin origin{.slot_name = name};
    ino_t inode = 0;
    std::ifstream file(mark_of(name));
    if (!(file >> origin.database >> origin.timeline >> inode) || inode != inode_of(name))
        return std::nullopt;
    return origin;
}

} // namespace

// A failure must not stop the stream. Its only cost is a slot that diagnose() reports, and the next survey
// tries again.
void mark_as_primary(const std::string& name) {
    const TimeLineID timeline = pg::call(GetWALInsertionTimeLine);
    const std::optional<Origin> origin = read_mark(name);
    const std::optional<ino_t> inode = inode_of(name);
    if (!inode || (origin && origin->timeline == timeline))
        return;
    const fs::path mark = mark_of(name);
    std::ofstream(mark) << MyDatabaseId << ' ' << timeline << ' ' << *inode << '\n';
    const fs::path directory = mark.parent_path();
    pg::call([&] {
        if (fsync_fname_ext(mark.c_str(), false, false, LOG) == 0)
            fsync_fname_ext(directory.c_str(), true, false, LOG);
    });
}

void unmark(const std::string& name) {
    fs::remove(mark_of(name));
}

std::vector<Origin> marked_slots() {
    std::vector<Origin> origins;
    std::error_code ignored;
    for (const fs::directory_entry& entry : fs::directory_iterator(slots_directory(), ignored))
        if (std::optional<Origin> origin = read_mark(entry.path().filename()))
            origins.push_back(std::move(*origin));
    return origins;
}

} // namespace outbox::slot
