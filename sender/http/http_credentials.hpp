#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "sender/http/http_client.hpp"

namespace outbox {

// What a sink adds to each request to be let in: custom headers, and a bearer token that is either a secret
// or comes from an OAuth2 client credentials grant.
class HttpCredentials {
public:
    // Throws Error if the options are incomplete or contradict each other. Reads no file.
    explicit HttpCredentials(const Options& options);
    static OptionTable option_table();

    bool sets_header(std::string_view name) const;

    // As HttpClient::start(). Credentials that cannot be had are a reply that failed.
    void start(HttpClient& client, HttpRequest request, HttpClient::Done done);

private:
    struct Grant {
        std::string url;
        Secret client_id;
        Secret client_secret;
        std::string parameters; // form-encoded, without the client's
        bool in_body;
    };
    struct Waiting {
        HttpRequest request;
        HttpClient::Done done;
    };

    void send(HttpClient& client, Waiting waiting);
    void add_to(HttpRequest& request);
    void expire();

    void fetch_token(HttpClient& client);
    HttpRequest token_request();
    // Empty, or why the reply holds no token.
    std::string take_token(const HttpReply& reply);
    void fail_waiting(const HttpReply& failed);

    std::vector<std::pair<std::string, Secret>> headers_;
    std::optional<Secret> token_;
    std::optional<Grant> grant_;
    std::string granted_token_;
    Instant renew_at_ = Instant::min();
    std::vector<Waiting> waiting_; // for the token that is being fetched
};

} // namespace outbox
