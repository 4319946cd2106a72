#pragma once

#include <filesystem>
#include <string_view>

namespace outbox {

// Throws Error if `path` leads into the working directory, which is the server's data directory.
void refuse_data_directory(const std::filesystem::path& path);

// Appends whole lines durably, or nothing, after ending a last line that lacks its line break. Returns false
// if another writer has the file locked, and throws Error on failure. The file is opened anew each time, so
// that it can be rotated.
bool append_lines(const std::filesystem::path& path, std::string_view lines);

} // namespace outbox
