#include "sender/config/check.hpp"

#include <nlohmann/json.hpp>
#include <poll.h>

#include "common/frames.hpp"
#include "sender/body/body_rewriter.hpp"
#include "sender/config/encryption_keys.hpp"
#include "sender/config/options.hpp"
#include "sender/descriptor.hpp"
#include "sender/sinks/sink_kinds.hpp"

namespace outbox {
namespace {

using nlohmann::json;

// The socket may have been made non-blocking.
void wait_for(int socket, short events) {
    pollfd polled{socket, events, 0};
    poll(&polled, 1, -1);
}

std::string read_configuration(int socket) {
    constexpr std::size_t read_bytes = 65536;
    Buffer input;
    while (true) {
        std::string_view rest = input.view();
        if (const auto frame = frames::take(rest)) {
            if (frame->type != frames::Type::configure)
                throw Error(sqlstate::internal_error, "the first frame is not a configuration");
            return std::string(frame->fields);
        }
        wait_for(socket, POLLIN);
        const ssize_t count = read(socket, input.room(read_bytes), read_bytes);
        if (count <= 0)
            throw Error(sqlstate::internal_error, "the input ended before the configuration");
        input.advance(static_cast<std::size_t>(count));
    }
}

void write_verdict(int socket, std::string_view verdict) {
    for (std::string_view rest = verdict; !rest.empty();) {
        wait_for(socket, POLLOUT);
        const ssize_t count = write(socket, rest.data(), rest.size());
        if (count < 0)
            throw system_failure("write the result of the check");
        rest.remove_prefix(static_cast<std::size_t>(count));
    }
}

json check_sink(const frames::Configure& configure) {
    const SinkKind kind = find_sink_kind(configure.kind);
    const EncryptionKeys keys(configure.kind, configure.options);
    json shown = json::parse(kind.check(keys.other_options()));
    keys.show_in(shown);
    return shown;
}

std::string test_sink(const frames::Configure& configure, std::string_view topic) {
    const EncryptionKeys keys(configure.kind, configure.options);
    const json given = parse_options(configure.options).value("encryption_keys", json::object());
    for (const auto& key : given.items())
        decode_encryption_key(key.key(), keys.find(key.key()).value());
    return find_sink_kind(configure.kind).test(keys.other_options(), topic);
}

} // namespace

std::string check_configuration(std::string_view configure_fields) {
    json verdict;
    try {
        frames::Configure configure;
        frames::read(configure_fields, configure);
        if (!configure.body_options.empty())
            BodyRewriter::check(configure.body_options);
        verdict["public_options"] = configure.body_options.empty() ? check_sink(configure) : json::object();
    } catch (const Error& error) {
        verdict = {
            {"error", {{"sqlstate", error.code()}, {"message", error.what()}, {"hint", error.hint()}}}};
    }
    return verdict.dump(-1, ' ', false, json::error_handler_t::replace);
}

void answer_check(int socket) {
    write_verdict(socket, check_configuration(read_configuration(socket)));
}

void answer_test(int socket, std::string_view topic) {
    const std::string fields = read_configuration(socket);
    frames::Configure configure;
    json verdict;
    try {
        frames::read(fields, configure);
        verdict = {{"ok", true}, {"message", test_sink(configure, topic)}};
    } catch (const Error& error) {
        verdict = {{"ok", false}, {"message", error.what()}};
    }
    write_verdict(socket, verdict.dump(-1, ' ', false, json::error_handler_t::replace));
}

} // namespace outbox
