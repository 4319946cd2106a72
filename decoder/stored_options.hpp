#pragma once

#include "engine/format.hpp"

namespace outbox {

// From the text of a JSON object in the database's encoding.
FormatOptions read_format_options(std::string_view object);

} // namespace outbox
