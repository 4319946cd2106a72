// The input is a file for `pg_outbox apply`. Reading it gives a manifest or a mistake, and nothing worse.

#include <cstdint>
#include <cstdlib>

#include <sys/mman.h>
#include <unistd.h>

#include "cli/apply/manifest.hpp"
#include "cli/apply/operator/operator_filter.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    using namespace outbox::cli;
    static const int file = memfd_create("manifest", 0);
    if (ftruncate(file, 0) != 0 || pwrite(file, data, size, 0) != static_cast<ssize_t>(size))
        std::abort();
    try {
        Warnings warnings;
        for (const OperatorStream& stream :
             read_manifest("/proc/self/fd/" + std::to_string(file), warnings).streams)
            for (const OperatorTable& table : stream.tables)
                if (table.filter)
                    translate_filter(table.filter, "id", "payload");
    } catch (const Mistake& mistake) {
        if (mistake.line < 0 || static_cast<std::size_t>(mistake.line) > size + 2)
            std::abort();
    }
    return 0;
}
