#pragma once

#include <string>

namespace outbox::cli {

// The file, or standard input for "-", as UTF-8 without byte-order marks. Every line ends in \n.
std::string read_text_file(const std::string& path);

} // namespace outbox::cli
