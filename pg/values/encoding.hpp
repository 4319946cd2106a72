#pragma once

#include <string>
#include <string_view>

#include "common/buffer.hpp"

// Between the database's encoding and UTF-8. Each returns its input when nothing needs converting, and else
// a view of `scratch`, which it clears first. Text that cannot be converted throws BadEvent.
//
// They guard their own server calls. The first conversion in each direction reads the catalogs, so it needs
// a transaction; a historic snapshot will do.
namespace outbox::pg {

// Inside a transaction, so that later conversions need none.
void prepare_conversions();

// A SQL_ASCII database is taken to hold UTF-8, which is checked.
std::string_view to_utf8(std::string_view server_text, Buffer& scratch);
std::string_view from_utf8(std::string_view utf8_text, Buffer& scratch);

std::string utf8_copy(std::string_view server_text);

} // namespace outbox::pg
