#include "sender/sinks/file/line_file.hpp"

#include <algorithm>
#include <array>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "common/spelling.hpp"
#include "sender/descriptor.hpp"

namespace outbox {
namespace {

namespace fs = std::filesystem;

Error failure(const char* action, const fs::path& path, int number = errno) {
    return system_failure(action + (" " + in_quotes(path.native())), number);
}

bool is_within(const fs::path& path, const fs::path& directory) {
    return !directory.empty() &&
           std::mismatch(directory.begin(), directory.end(), path.begin(), path.end()).first ==
               directory.end();
}

Descriptor open_for_append(const fs::path& path) {
    // Opening a FIFO must not wait for a reader.
    constexpr int flags = O_RDWR | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
    int file = open(path.c_str(), flags);
    // A dangling link is not followed: nobody has checked where it leads.
    if (file < 0 && errno == ENOENT)
        file = open(path.c_str(), flags | O_CREAT | O_NOFOLLOW, S_IRUSR | S_IWUSR | S_IRGRP);
    if (file < 0)
        throw failure("open file", path);
    return Descriptor(file);
}

void sync_directory(const fs::path& path) {
    const Descriptor directory(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    // Some file systems cannot sync a directory.
    if (!directory || (fsync(directory.get()) != 0 && errno != EINVAL))
        throw failure("sync directory", path);
}

// The bytes that an append is about to fill. The file has them as an extended attribute while it lasts, which
// after a crash tells the sink's own torn line from text that someone else left without a line break.
struct Append {
    std::int64_t start = 0;
    std::int64_t end = 0;
};
constexpr const char* append_attribute = "user.pg_outbox.append";

// Errors are ignored in these three. Without the attribute, a torn line is kept like anyone's.
void note_append(int file, Append append) {
    fsetxattr(file, append_attribute, &append, sizeof append, 0);
}

void forget_append(int file) {
    fremovexattr(file, append_attribute);
}

Append unfinished_append(int file) {
    Append append;
    return fgetxattr(file, append_attribute, &append, sizeof append) == sizeof append ? append : Append();
}

// Where the last line begins, or `least` if it begins before that.
off_t start_of_last_line(int file, const fs::path& path, off_t least, off_t size) {
    std::array<char, 4096> chunk{};
    for (off_t end = size; end > least;) {
        const off_t start = std::max<off_t>(end - static_cast<off_t>(chunk.size()), least);
        const ssize_t count = pread(file, chunk.data(), static_cast<std::size_t>(end - start), start);
        if (count != end - start)
            throw failure("read file", path, count < 0 ? errno : EAGAIN);
        const auto line_break = std::string_view(chunk.data(), static_cast<std::size_t>(count)).rfind('\n');
        if (line_break != std::string_view::npos)
            return start + static_cast<off_t>(line_break + 1);
        end = start;
    }
    return least;
}

// Removes what a crash left of one of the sink's lines, which was never acknowledged. Returns the new size.
off_t cut_torn_line(int file, const fs::path& path, off_t size) {
    const Append append = unfinished_append(file);
    if (append.start < 0 || size <= append.start || size >= append.end)
        return size;
    const off_t end = start_of_last_line(file, path, append.start, size);
    if (end < size && ftruncate(file, end) != 0)
        throw failure("truncate file", path);
    return end;
}

void write_all(int file, const fs::path& path, std::string_view bytes) {
    while (!bytes.empty()) {
        const ssize_t count = write(file, bytes.data(), bytes.size());
        if (count < 0)
            throw failure("write to file", path);
        bytes.remove_prefix(static_cast<std::size_t>(count));
    }
}

// Lines in a file that was deleted, renamed or emptied while they were written may never reach its reader.
void check_still_there(int file, const fs::path& path, off_t least_size) {
    struct stat written {};
    struct stat named {};
    if (fstat(file, &written) != 0)
        throw failure("examine file", path);
    if (stat(path.c_str(), &named) != 0 || named.st_dev != written.st_dev || named.st_ino != written.st_ino ||
        written.st_size < least_size)
        throw Error(sqlstate::system_error,
                    "file " + in_quotes(path.native()) + " was rotated or removed during a write");
}

} // namespace

void refuse_data_directory(const fs::path& path) {
    std::error_code unreadable; // then opening it fails too, and says why
    const fs::path directory = fs::current_path(unreadable);
    if (is_within(path.lexically_normal(), directory) ||
        is_within(fs::weakly_canonical(path, unreadable), directory))
        throw Error(sqlstate::invalid_parameter_value,
                    "file " + in_quotes(path.native()) + " is in the data directory",
                    "Choose a path outside it.");
}

bool append_lines(const fs::path& path, std::string_view lines) {
    refuse_data_directory(path);
    const Descriptor file = open_for_append(path);
    if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
        if (errno == EWOULDBLOCK)
            return false;
        throw failure("lock file", path);
    }
    struct stat status {};
    if (fstat(file.get(), &status) != 0)
        throw failure("examine file", path);
    if (!S_ISREG(status.st_mode))
        throw Error(sqlstate::system_error, in_quotes(path.native()) + " is not a regular file");

    const off_t size = cut_torn_line(file.get(), path, status.st_size);
    // Whoever created the file, its name is durable before its first line.
    if (size == 0)
        sync_directory(fs::weakly_canonical(path).parent_path());
    const bool has_open_line = size > 0 && start_of_last_line(file.get(), path, size - 1, size) < size;
    const std::string_view line_break = has_open_line ? "\n" : "";
    const off_t end = size + static_cast<off_t>(line_break.size() + lines.size());
    note_append(file.get(), {size, end});
    try {
        write_all(file.get(), path, line_break);
        write_all(file.get(), path, lines);
        if (fdatasync(file.get()) != 0)
            throw failure("sync file", path);
    } catch (const Error&) {
        // Should this fail too, the next append cuts the torn line.
        if (ftruncate(file.get(), size) == 0)
            forget_append(file.get());
        throw;
    }
    forget_append(file.get());
    check_still_there(file.get(), path, end);
    return true;
}

} // namespace outbox
