#include "sender/http/http_url.hpp"

#include <algorithm>
#include <memory>

#include <curl/curl.h>

#include "common/ascii.hpp"
#include "common/percent_encoding.hpp"

namespace outbox {
namespace {

constexpr std::string_view placeholder = "{topic}";

class ParsedUrl {
public:
    explicit ParsedUrl(const std::string& url)
        : valid_(curl_url_set(handle_.get(), CURLUPART_URL, url.c_str(), 0) == CURLUE_OK) {}

    std::string part(CURLUPart which) const {
        char* text = nullptr;
        if (!valid_ || curl_url_get(handle_.get(), which, &text, 0) != CURLUE_OK)
            return {};
        const std::unique_ptr<char, decltype(&curl_free)> owned(text, curl_free);
        return text;
    }

    std::string origin() const {
        const std::string port = part(CURLUPART_PORT);
        return valid_
                   ? part(CURLUPART_SCHEME) + "://" + part(CURLUPART_HOST) + (port.empty() ? "" : ":") + port
                   : "";
    }

private:
    std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> handle_{curl_url(), curl_url_cleanup};
    bool valid_;
};

} // namespace

HttpUrl::HttpUrl(const Options& options, std::string_view option) : text_(options.text(option)) {
    const std::string sample = for_topic("a");
    const ParsedUrl parsed(sample);
    host_ = parsed.part(CURLUPART_HOST);
    root_ = parsed.origin() + "/";
    has_credentials_ = !parsed.part(CURLUPART_USER).empty() || !parsed.part(CURLUPART_PASSWORD).empty();

    const bool is_http = ascii::starts_with_ignoring_case(sample, "http://") ||
                         ascii::starts_with_ignoring_case(sample, "https://");
    if (!is_http || host_.empty() || !std::ranges::all_of(sample, ascii::is_visible))
        throw invalid_option(
            option, "is not a valid http or https URL",
            "Write it as https://host/path, and percent-encode spaces and other letters than "
            "ASCII's.");
    if (sample.find_first_of("{}") != std::string::npos)
        throw invalid_option(option, "has a placeholder that is not {topic}", "Write braces as %7B and %7D.");
    if (ParsedUrl(for_topic("b")).origin() != parsed.origin())
        throw invalid_option(option, "has {topic} in its host",
                             "Events must not choose the server they go to.");
}

std::string HttpUrl::for_topic(std::string_view topic) const {
    std::string url = text_;
    // An encoded topic has no braces, so this ends.
    for (std::size_t at = 0; (at = url.find(placeholder, at)) != std::string::npos;)
        url.replace(at, placeholder.size(), percent_encoded(topic, Unescaped::uri_component));
    return url;
}

bool HttpUrl::can_hold(std::string_view topic) const {
    return (topic != "." && topic != "..") || text_.find(placeholder) == std::string::npos;
}

std::string url_origin(const std::string& url) {
    return ParsedUrl(url).origin();
}

} // namespace outbox
