#pragma once

#include <string>

namespace outbox::cli {

// page.html, with page.css and page.js inside it.
std::string page_html();
// A Content-Security-Policy that lets those two run, and nothing else.
std::string page_policy();

} // namespace outbox::cli
