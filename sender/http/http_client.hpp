#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <curl/curl.h>

#include "sender/config/options.hpp"
#include "sender/event_loop.hpp"
#include "sender/http/http_reply.hpp"

namespace outbox {

struct HttpSettings {
    // Throws Error if the options contradict each other.
    HttpSettings(const Options& options, Duration default_timeout);
    static OptionTable option_table();

    Duration timeout;
    Duration connect_timeout;
    bool verify;
    std::string ca_file;
    std::string cert_file;
    std::string key_file;
    std::optional<Secret> key_password;
    std::string proxy;
};

struct HttpRequest {
    std::string url;
    // Names are tokens, and values hold no control character.
    std::vector<std::pair<std::string, std::string>> headers = {};
    std::optional<std::string> body = {}; // with one it is a POST, else a GET
    // For Basic authentication, or for AWS Signature Version 4 if there is a scope.
    std::string user = {};
    std::string password = {};
    std::string aws_scope = {}; // "<region>:<service>"
    // Masked in a refusal, which may echo the request.
    std::vector<std::string> secrets = {};
    const char* method = nullptr; // in place of POST or GET
};

// Requests on the event loop, over kept-alive connections. It follows no redirect. Its only retry is
// libcurl's own, when a kept connection closes without a byte of reply: that can repeat a request, not lose
// it.
class HttpClient {
public:
    using Done = std::function<void(const HttpReply&)>;

    HttpClient(EventLoop& loop, HttpSettings settings);
    HttpClient(const HttpClient&) = delete;
    HttpClient& operator=(const HttpClient&) = delete;
    ~HttpClient();

    // Calls `done` once, from within the call or from the loop; it may start other requests.
    void start(HttpRequest request, Done done);

private:
    class Transfer;

    static int on_socket(CURL* easy, curl_socket_t socket, int wanted, void* client, void* unused) noexcept;
    static int on_timer(CURLM* multi, long milliseconds, void* client) noexcept;
    static int on_close(void* client, curl_socket_t socket) noexcept;
    void drop_talkative_connections();
    void advance(curl_socket_t socket, int ready);

    EventLoop& loop_;
    HttpSettings settings_;
    EventLoop::Timer timer_;
    std::set<curl_socket_t> kept_sockets_; // they have served a request, and libcurl keeps them open
    std::set<curl_socket_t> busy_sockets_; // a transfer waits on them
    bool has_unstarted_transfers_ = false;
    std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi_;
    std::map<CURL*, std::unique_ptr<Transfer>> transfers_;
};

} // namespace outbox
