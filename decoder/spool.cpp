#include "decoder/spool.hpp"

#include <cerrno>
#include <cstring>

#include "pg/guard.hpp"

extern "C" {
#include "utils/wait_event.h"
}

namespace outbox {
namespace {

void require_all(std::int64_t done, std::size_t wanted, const char* action, File file) {
    if (done == static_cast<std::int64_t>(wanted))
        return;
    if (done >= 0)
        errno = ENOSPC;
    ereport(ERROR, errcode_for_file_access(),
            errmsg("could not %s temporary file \"%s\": %m", action, FilePathName(file)));
}

} // namespace

void Spool::append(std::string_view bytes) {
    if (recent_.size() + bytes.size() <= most_in_memory_)
        return recent_.append(bytes);
    if (file_ == 0)
        file_ = pg::call([] { return OpenTemporaryFile(true); });
    for (const std::string_view part : {recent_.view(), bytes}) {
        if (!part.empty())
            write_file(in_file_, part.data(), part.size());
        in_file_ += part.size();
    }
    recent_.clear();
}

void Spool::read(std::uint64_t offset, void* out, std::size_t length) const {
    if (offset >= in_file_) {
        std::memcpy(out, recent_.data() + (offset - in_file_), length);
        return;
    }
    pg::call([&] {
        require_all(FileRead(file_, static_cast<char*>(out), static_cast<int>(length),
                             static_cast<off_t>(offset), WAIT_EVENT_BUFFILE_READ),
                    length, "read", file_);
    });
}

void Spool::overwrite(std::uint64_t offset, const void* bytes, std::size_t length) {
    if (offset >= in_file_)
        std::memcpy(recent_.data() + (offset - in_file_), bytes, length);
    else
        write_file(offset, static_cast<const char*>(bytes), length);
}

void Spool::write_file(std::uint64_t offset, const char* bytes, std::size_t length) const {
    pg::call([&] {
        require_all(FileWrite(file_, const_cast<char*>(bytes), static_cast<int>(length),
                              static_cast<off_t>(offset), WAIT_EVENT_BUFFILE_WRITE),
                    length, "write", file_);
    });
}

void Spool::clear() {
    if (file_ != 0)
        FileClose(std::exchange(file_, 0));
    in_file_ = 0;
    recent_.clear();
}

} // namespace outbox
