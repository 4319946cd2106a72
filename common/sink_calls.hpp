#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace outbox {

// Where the arguments of the first call of create_sink or alter_sink start in SQL that may be malformed.
// Comments are passed over. Strings are not, because they may be code, as that of DO is.
std::optional<std::size_t> find_sink_arguments(std::string_view sql);

} // namespace outbox
