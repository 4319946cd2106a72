#pragma once

#include "pg/server.hpp"

#include <span>

namespace outbox {

// The elements of a text[] or name[], in the current memory context. A NULL element is a null pointer.
std::span<const char*> array_strings(Datum array);

} // namespace outbox
