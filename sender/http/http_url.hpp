#pragma once

#include <string>
#include <string_view>

#include "sender/config/options.hpp"

namespace outbox {

// An http or https URL from a sink's options, whose path or query may hold {topic}.
class HttpUrl {
public:
    // Throws Error, quoting nothing of the URL, if it is not valid.
    HttpUrl(const Options& options, std::string_view option);

    const std::string& text() const { return text_; }
    std::string for_topic(std::string_view topic) const;
    // False if the topic would climb the path instead of naming a part of it.
    bool can_hold(std::string_view topic) const;

    const std::string& host() const { return host_; }
    // The scheme, host and port alone, with a final slash.
    const std::string& root() const { return root_; }
    bool has_credentials() const { return has_credentials_; }

private:
    std::string text_;
    std::string host_;
    std::string root_;
    bool has_credentials_ = false;
};

// Scheme, host and port: all of a URL that is sure to hold no secret. Empty if it is not valid.
std::string url_origin(const std::string& url);

} // namespace outbox
