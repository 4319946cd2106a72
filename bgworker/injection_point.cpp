#include "bgworker/injection_point.hpp"

#include <cstdlib>
#include <fcntl.h>
#include <string>
#include <unistd.h>

#include "bgworker/worker.hpp"

extern "C" {
#include "storage/latch.h"
}

namespace outbox::worker {
namespace {

// False if no test has asked for this point.
bool report_arrival(const std::string& path) {
    const std::string line = std::to_string(MyProcPid) + "\n";
    const int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file < 0)
        return false;
    const bool is_written = write(file, line.data(), line.size()) > 0;
    close(file);
    return is_written;
}

} // namespace

void injection_point(const char* name) {
    static const char* const folder = std::getenv("PG_OUTBOX_INJECTION_POINTS");
    if (folder == nullptr)
        return;
    const std::string path = std::string(folder) + "/" + std::to_string(MyDatabaseId) + "." + name;
    if (!report_arrival(path))
        return;
    while (access(path.c_str(), F_OK) == 0)
        wait(Milliseconds(5));
    // The wait may have used up a wake-up that was meant for the worker's own loop.
    SetLatch(MyLatch);
}

} // namespace outbox::worker
