#pragma once

#include "pg/server.hpp"

namespace outbox::pg {

// Below ERROR. The texts are in the database's encoding.
void report(int level, const std::string& message, const std::string& hint = {});

// UTF-8 from outside as text that the database can hold, with `?` for what it cannot.
std::string printable(std::string_view utf8);

} // namespace outbox::pg
