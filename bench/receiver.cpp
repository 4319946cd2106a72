// Stands in for a webhook, Nakadi and SQS on loopback, and does as little as it can: it accepts
// everything, and notes which orders it saw. GET /tally answers "<orders> <distinct>" and starts afresh.
//
// usage: bench_receiver PORT

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <strings.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <nlohmann/json.hpp>
#include <openssl/crypto.h>
#include <openssl/evp.h>

namespace {

std::mutex orders_mutex;
std::vector<long> orders;

// Calls `visit` with what follows each `marker`.
template <typename Visit>
void after_each(std::string_view text, std::string_view marker, Visit visit) {
    while (const void* hit = memmem(text.data(), text.size(), marker.data(), marker.size())) {
        text.remove_prefix(static_cast<const char*>(hit) - text.data() + marker.size());
        visit(text);
    }
}

void note_orders(std::string_view body) {
    const std::lock_guard lock(orders_mutex);
    after_each(body, "order_id", [](std::string_view rest) {
        orders.push_back(std::atol(rest.data() + std::strspn(rest.data(), "\\\": ")));
    });
}

std::string take_tally() {
    const std::lock_guard lock(orders_mutex);
    std::sort(orders.begin(), orders.end());
    const auto distinct = std::unique(orders.begin(), orders.end()) - orders.begin();
    std::string tally = std::to_string(orders.size()) + ' ' + std::to_string(distinct);
    orders.clear();
    return tally;
}

std::string md5_hex(const std::string& text) {
    unsigned char digest[16];
    EVP_Digest(text.data(), text.size(), digest, nullptr, EVP_md5(), nullptr);
    char hex[2 * sizeof digest + 1];
    OPENSSL_buf2hexstr_ex(hex, sizeof hex, nullptr, digest, sizeof digest, '\0');
    return hex;
}

// The sink takes an entry for stored only if the answer has its body's MD5.
std::string accept_sqs_entries(std::string_view body) {
    const auto request = nlohmann::json::parse(body);
    auto stored = nlohmann::json::array();
    for (const auto& entry : request.at("Entries"))
        stored.push_back({{"Id", entry.at("Id")},
                          {"MessageId", "0"},
                          {"MD5OfMessageBody", md5_hex(entry.at("MessageBody").get<std::string>())}});
    return nlohmann::json{{"Successful", stored}}.dump();
}

const char* header(const std::string& head, const char* name) {
    const char* found = strcasestr(head.c_str(), name);
    return found ? found + std::strlen(name) : nullptr;
}

std::string answer(const std::string& head, std::string_view body) {
    if (head.starts_with("GET /tally "))
        return take_tally();
    if (head.starts_with("GET "))
        return R"({"category":"data","cleanup_policy":"delete","partition_strategy":"random"})";
    note_orders(body);
    return header(head, "\nx-amz-target:") ? accept_sqs_entries(body) : "";
}

bool receive_more(int connection, std::string& input) {
    char chunk[1 << 16];
    const ssize_t size = read(connection, chunk, sizeof chunk);
    input.append(chunk, std::max<ssize_t>(size, 0));
    return size > 0;
}

bool serve_request(int connection, std::string& input) {
    size_t head_size;
    while ((head_size = input.find("\r\n\r\n")) == std::string::npos)
        if (!receive_more(connection, input))
            return false;
    const std::string head = input.substr(0, head_size + 4);
    const char* length = header(head, "\ncontent-length:");
    const size_t body_size = length ? std::atol(length) : 0;
    while (input.size() < head.size() + body_size)
        if (!receive_more(connection, input))
            return false;

    const std::string body = answer(head, std::string_view(input).substr(head.size(), body_size));
    input.erase(0, head.size() + body_size);
    const std::string response =
        "HTTP/1.1 200 OK\r\nContent-Length: " + std::to_string(body.size()) + "\r\n\r\n" + body;
    return send(connection, response.data(), response.size(), MSG_NOSIGNAL) > 0;
}

void serve(int connection) {
    const int on = 1;
    setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    for (std::string input; serve_request(connection, input);) {
    }
    close(connection);
}

} // namespace

int main(int argc, char** argv) {
    if (argc != 2) {
        std::fputs("usage: bench_receiver PORT\n", stderr);
        return 2;
    }
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_port = htons(std::atoi(argv[1]));
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 &&
        listen(listener, SOMAXCONN) == 0) {
        std::puts("listening");
        std::fflush(stdout);
        for (int connection; (connection = accept(listener, nullptr, nullptr)) >= 0;)
            std::thread(serve, connection).detach();
    }
    std::perror("bench_receiver");
    return 1;
}
