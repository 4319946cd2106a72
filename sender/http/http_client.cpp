#include "sender/http/http_client.hpp"

#include <algorithm>
#include <array>
#include <system_error>

#include <sys/socket.h>
#include <unistd.h>

#include "common/limits.hpp"
#include "sender/http/http_url.hpp"

namespace outbox {
namespace {

constexpr std::size_t largest_reply_body = 4 * limits::mebibyte;
constexpr std::size_t largest_reply_headers = limits::mebibyte / 4;
constexpr curl_off_t longest_retry_after_seconds = 600;
constexpr long most_idle_connections = 256;
constexpr Duration default_connect_timeout = std::chrono::seconds(10);

Error library_failure(const char* reason) {
    return {sqlstate::system_error, std::string("could not set up libcurl: ") + reason};
}

CURLM* make_multi() {
    static const CURLcode initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
    CURLM* multi = initialised == CURLE_OK ? curl_multi_init() : nullptr;
    if (multi == nullptr)
        throw library_failure("it did not start");
    return multi;
}

void mask(std::string& text, const std::string& secret) {
    // Anything shorter would match innocent words.
    constexpr std::size_t shortest = 8;
    if (secret.size() < shortest)
        return;
    for (std::size_t at = 0; (at = text.find(secret, at)) != std::string::npos; at += secret.size())
        text.replace(at, secret.size(), secret.size(), '*');
}

} // namespace

OptionTable HttpSettings::option_table() {
    return {{.name = "timeout_ms", .type = OptionType::integer, .least = 1},
            {.name = "connect_timeout_ms", .type = OptionType::integer, .least = 1},
            {.name = "tls_verify", .type = OptionType::boolean},
            {.name = "tls_ca_file", .type = OptionType::path},
            {.name = "tls_cert_file", .type = OptionType::path},
            {.name = "tls_key_file", .type = OptionType::path},
            {.name = "tls_key_password", .type = OptionType::secret},
            {.name = "proxy", .type = OptionType::url}};
}

HttpSettings::HttpSettings(const Options& options, Duration default_timeout)
    : timeout(options.integer("timeout_ms", default_timeout.count())),
      connect_timeout(options.integer("connect_timeout_ms", default_connect_timeout.count())),
      verify(options.boolean("tls_verify", true)), ca_file(options.text("tls_ca_file")),
      cert_file(options.text("tls_cert_file")), key_file(options.text("tls_key_file")),
      key_password(options.secret("tls_key_password")),
      proxy(options.has("proxy") ? HttpUrl(options, "proxy").text() : "") {
    if (cert_file.empty() && (!key_file.empty() || key_password))
        throw invalid_option("tls_cert_file", "is required with a client key");
}

// One request and its reply.
class HttpClient::Transfer {
public:
    Transfer(HttpRequest request, HttpClient& client) : request_(std::move(request)) {
        if (!easy_)
            throw library_failure("out of memory");
        set_connection(client.settings_);
        set_tls(client.settings_);
        set_request();
        set(CURLOPT_ERRORBUFFER, error_.data());
        set(CURLOPT_WRITEFUNCTION, on_body);
        set(CURLOPT_WRITEDATA, this);
        set(CURLOPT_HEADERFUNCTION, on_header);
        set(CURLOPT_HEADERDATA, this);
        set(CURLOPT_CLOSESOCKETFUNCTION, on_close);
        set(CURLOPT_CLOSESOCKETDATA, &client);
    }

    CURL* handle() const { return easy_.get(); }

    HttpReply take_reply(CURLcode result) {
        if (result != CURLE_OK && !reply_.truncated)
            return no_reply(reason(result), result != CURLE_COULDNT_CONNECT);
        // libcurl reports both of these as complete transfers.
        if (!has_all_headers_)
            return no_reply("the reply ends within its headers");
        reply_.status = static_cast<int>(info<long>(CURLINFO_RESPONSE_CODE));
        if (reply_.is_success() && request_.body &&
            info<curl_off_t>(CURLINFO_SIZE_UPLOAD_T) < static_cast<curl_off_t>(request_.body->size()))
            return no_reply("it reported success and hung up before it had the whole request");
        reply_.retry_after = std::chrono::seconds(
            std::clamp<curl_off_t>(info<curl_off_t>(CURLINFO_RETRY_AFTER), 0, longest_retry_after_seconds));
        if (!reply_.is_success())
            for (const std::string& secret : request_.secrets)
                mask(reply_.body, secret);
        return std::move(reply_);
    }

    // The connection that libcurl keeps after the transfer, or CURL_SOCKET_BAD.
    curl_socket_t kept_socket() const {
        curl_socket_t socket = CURL_SOCKET_BAD;
        curl_easy_getinfo(handle(), CURLINFO_ACTIVESOCKET, &socket);
        return socket;
    }

    Done done;

private:
    HttpReply no_reply(const std::string& reason, bool was_connected = true) const {
        return {.failure = "no reply from " + url_origin(request_.url) + ": " + reason,
                .was_sent = was_connected && info<long>(CURLINFO_REQUEST_SIZE) > 0};
    }

    template <typename Value>
    void set(CURLoption option, Value value) {
        if (const CURLcode result = curl_easy_setopt(handle(), option, value); result != CURLE_OK)
            throw library_failure(curl_easy_strerror(result));
    }

    template <typename Value>
    Value info(CURLINFO what) const {
        Value value = 0;
        curl_easy_getinfo(handle(), what, &value);
        return value;
    }

    void set_connection(const HttpSettings& settings) {
#if CURL_AT_LEAST_VERSION(7, 85, 0)
        set(CURLOPT_PROTOCOLS_STR, "http,https");
#else
        set(CURLOPT_PROTOCOLS, long{CURLPROTO_HTTP | CURLPROTO_HTTPS});
#endif
        set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
        set(CURLOPT_NOSIGNAL, 1L);
        set(CURLOPT_TCP_KEEPALIVE, 1L);
        set(CURLOPT_TIMEOUT_MS, static_cast<long>(settings.timeout.count()));
        set(CURLOPT_CONNECTTIMEOUT_MS, static_cast<long>(settings.connect_timeout.count()));
        // Empty strings keep the environment's proxy variables out of it.
        set(CURLOPT_PROXY, settings.proxy.c_str());
        set(CURLOPT_NOPROXY, "");
    }

    void set_tls(HttpSettings& settings) {
        set(CURLOPT_SSL_VERIFYPEER, settings.verify ? 1L : 0L);
        set(CURLOPT_SSL_VERIFYHOST, settings.verify ? 2L : 0L);
        set(CURLOPT_SSLVERSION, long{CURL_SSLVERSION_TLSv1_2});
        if (!settings.ca_file.empty()) {
            set(CURLOPT_CAINFO, settings.ca_file.c_str());
            set(CURLOPT_CAPATH, static_cast<const char*>(nullptr));
#if CURL_AT_LEAST_VERSION(7, 87, 0)
            set(CURLOPT_CA_CACHE_TIMEOUT, 0L); // or a replaced file would be ignored for a day
#endif
        }
        if (settings.cert_file.empty())
            return;
        set(CURLOPT_SSLCERT, settings.cert_file.c_str());
        if (!settings.key_file.empty())
            set(CURLOPT_SSLKEY, settings.key_file.c_str());
        // Given none, OpenSSL would ask on the terminal.
        set(CURLOPT_KEYPASSWD, settings.key_password ? settings.key_password->value().c_str() : "");
    }

    void set_request() {
        set(CURLOPT_URL, request_.url.c_str());
        set(CURLOPT_USERAGENT, "pg_outbox/" PG_OUTBOX_VERSION);
        set(CURLOPT_CUSTOMREQUEST, request_.method);
        if (request_.body) {
            set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request_.body->size()));
            set(CURLOPT_POSTFIELDS, request_.body->data());
        }
        if (!request_.user.empty()) {
            set(CURLOPT_USERNAME, request_.user.c_str());
            set(CURLOPT_PASSWORD, request_.password.c_str());
        }
        // Waiting for "100 Continue" costs a round trip. But libcurl would sign the line that turns it off.
        if (request_.aws_scope.empty()) {
            add_header("Expect:");
        } else {
            set(CURLOPT_AWS_SIGV4, ("aws:amz:" + request_.aws_scope).c_str());
            set(CURLOPT_EXPECT_100_TIMEOUT_MS, 1L);
        }
        for (const auto& [name, value] : request_.headers)
            add_header(value.empty() ? name + ";" : std::string(name).append(": ").append(value));
        set(CURLOPT_HTTPHEADER, headers_.get());
    }

    void add_header(const std::string& line) {
        curl_slist* list = curl_slist_append(headers_.get(), line.c_str());
        if (list == nullptr)
            throw library_failure("out of memory");
        if (!headers_)
            headers_.reset(list);
    }

    // libcurl's longer texts mostly hold timings, which would make each attempt a new cause.
    std::string reason(CURLcode result) const {
        const bool about_certificates = result == CURLE_PEER_FAILED_VERIFICATION ||
                                        result == CURLE_SSL_CERTPROBLEM || result == CURLE_SSL_CACERT_BADFILE;
        if (about_certificates && error_.front() != '\0')
            return excerpt(error_.data());
        if (result == CURLE_WRITE_ERROR)
            return "the reply's headers are too long";
        const auto system_error = static_cast<int>(info<long>(CURLINFO_OS_ERRNO));
        if (result == CURLE_COULDNT_CONNECT && system_error != 0)
            return std::generic_category().message(system_error);
        return curl_easy_strerror(result);
    }

    // Taking fewer bytes than offered ends the transfer.
    static std::size_t on_body(char* bytes, std::size_t /*one*/, std::size_t count, void* transfer) noexcept {
        HttpReply& reply = static_cast<Transfer*>(transfer)->reply_;
        const std::size_t taken = std::min(count, largest_reply_body - reply.body.size());
        reply.body.append(bytes, taken);
        reply.truncated = taken < count;
        return taken;
    }

    // Called for each line, also of an interim reply and of a proxy's reply to CONNECT.
    static std::size_t on_header(char* bytes, std::size_t /*one*/, std::size_t count,
                                 void* transfer) noexcept {
        Transfer& self = *static_cast<Transfer*>(transfer);
        const std::string_view line(bytes, count);
        if (line.starts_with("HTTP/"))
            self.has_all_headers_ = false;
        else if (line == "\r\n" || line == "\n")
            self.has_all_headers_ = true;
        self.header_bytes_ += count;
        return self.header_bytes_ <= largest_reply_headers ? count : 0;
    }

    HttpRequest request_;
    HttpReply reply_;
    std::size_t header_bytes_ = 0;
    bool has_all_headers_ = false;
    std::array<char, CURL_ERROR_SIZE> error_{};
    std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr, curl_slist_free_all};
    std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> easy_{curl_easy_init(), curl_easy_cleanup};
};

HttpClient::HttpClient(EventLoop& loop, HttpSettings settings)
    : loop_(loop), settings_(std::move(settings)), timer_(loop, [this] { advance(CURL_SOCKET_TIMEOUT, 0); }),
      multi_(make_multi(), curl_multi_cleanup) {
    curl_multi_setopt(multi_.get(), CURLMOPT_SOCKETFUNCTION, on_socket);
    curl_multi_setopt(multi_.get(), CURLMOPT_SOCKETDATA, this);
    curl_multi_setopt(multi_.get(), CURLMOPT_TIMERFUNCTION, on_timer);
    curl_multi_setopt(multi_.get(), CURLMOPT_TIMERDATA, this);
    // The default shrinks with the number of requests in flight, and so closes connections between bursts.
    curl_multi_setopt(multi_.get(), CURLMOPT_MAXCONNECTS, most_idle_connections);
}

HttpClient::~HttpClient() {
    for (const auto& transfer : transfers_)
        curl_multi_remove_handle(multi_.get(), transfer.first);
}

void HttpClient::start(HttpRequest request, Done done) {
    std::unique_ptr<Transfer> transfer;
    try {
        transfer = std::make_unique<Transfer>(std::move(request), *this);
        if (const CURLMcode result = curl_multi_add_handle(multi_.get(), transfer->handle());
            result != CURLM_OK)
            throw library_failure(curl_multi_strerror(result));
    } catch (const Error& error) {
        done({.failure = error.what()});
        return;
    }
    transfer->done = std::move(done);
    CURL* const handle = transfer->handle();
    transfers_.emplace(handle, std::move(transfer));
    has_unstarted_transfers_ = true;
}

int HttpClient::on_socket(CURL* /*easy*/, curl_socket_t socket, int wanted, void* client,
                          void* /*unused*/) noexcept {
    auto* self = static_cast<HttpClient*>(client);
    if (wanted == CURL_POLL_REMOVE) {
        self->busy_sockets_.erase(socket);
        self->loop_.unwatch(socket);
        return 0;
    }
    self->busy_sockets_.insert(socket);
    const int events =
        ((wanted & CURL_POLL_IN) != 0 ? POLLIN : 0) | ((wanted & CURL_POLL_OUT) != 0 ? POLLOUT : 0);
    self->loop_.watch(socket, static_cast<short>(events), [self, socket](short ready) {
        // Reading finds what went wrong, after any reply that came before it.
        self->advance(socket, ((ready & ~POLLOUT) != 0 ? CURL_CSELECT_IN : 0) |
                                  ((ready & POLLOUT) != 0 ? CURL_CSELECT_OUT : 0));
    });
    return 0;
}

int HttpClient::on_timer(CURLM* /*multi*/, long milliseconds, void* client) noexcept {
    EventLoop::Timer& timer = static_cast<HttpClient*>(client)->timer_;
    if (milliseconds < 0)
        timer.stop();
    else
        timer.start(Duration(milliseconds));
    return 0;
}

int HttpClient::on_close(void* client, curl_socket_t socket) noexcept {
    static_cast<HttpClient*>(client)->kept_sockets_.erase(socket);
    return close(socket);
}

// libcurl 7.88 reuses a connection on which the peer has spoken out of turn, such as with a second reply to
// one request, and takes those bytes for the next request's reply. It does discard one that is at its end.
void HttpClient::drop_talkative_connections() {
    std::vector<pollfd> sockets;
    for (const curl_socket_t socket : kept_sockets_)
        if (!busy_sockets_.contains(socket))
            sockets.push_back({socket, POLLIN, 0});
    if (sockets.empty() || poll(sockets.data(), sockets.size(), 0) <= 0)
        return;
    for (const pollfd& socket : sockets) {
        if (socket.revents == 0)
            continue;
        shutdown(socket.fd, SHUT_RDWR);
        std::array<char, 4096> discarded{};
        while (recv(socket.fd, discarded.data(), discarded.size(), MSG_DONTWAIT) > 0) {
        }
        kept_sockets_.erase(socket.fd);
    }
}

void HttpClient::advance(curl_socket_t socket, int ready) {
    if (has_unstarted_transfers_)
        drop_talkative_connections();
    if (socket == CURL_SOCKET_TIMEOUT)
        has_unstarted_transfers_ = false;
    int count = 0;
    curl_multi_socket_action(multi_.get(), socket, ready, &count);
    while (const CURLMsg* finished = curl_multi_info_read(multi_.get(), &count)) {
        const std::unique_ptr<Transfer> transfer =
            std::move(transfers_.extract(finished->easy_handle).mapped());
        const HttpReply reply = transfer->take_reply(finished->data.result);
        if (const curl_socket_t kept = transfer->kept_socket(); kept != CURL_SOCKET_BAD)
            kept_sockets_.insert(kept);
        curl_multi_remove_handle(multi_.get(), transfer->handle());
        transfer->done(reply);
    }
}

} // namespace outbox
