#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "common/json/json_text.hpp"
#include "common/spelling.hpp"
#include "sender/config/options.hpp"
#include "sender/descriptor.hpp"
#include "sender/sinks/file/line_file.hpp"
#include "sender/sinks/sink_kinds.hpp"

namespace outbox {
namespace {

constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();
constexpr Duration lock_interval{2};
constexpr Duration lock_patience{3000};

Options file_options(std::string_view options) {
    return {options, {{.name = "path", .type = OptionType::path, .required = true}}};
}

// Adds nothing, and returns false, if the body would not survive being put on one line.
bool add_line(Buffer& lines, std::string_view body) {
    const bool broken =
        body.find('\n') != std::string_view::npos || body.find('\r') != std::string_view::npos;
    try {
        if (broken)
            json::validate(body);
    } catch (const BadEvent&) {
        return false;
    }
    lines.append(body);
    if (broken)
        json::fold_lines(lines.data() + lines.size() - body.size(), body.size());
    lines.append('\n');
    return true;
}

// Collects the requests of one turn of the loop, and writes them in the stream's order under one sync.
class FileSink final : public Sink {
public:
    FileSink(const SinkContext& context, const Options& options)
        : path_(options.text("path")), batch_size_(context.batch_size),
          timer_(context.loop, [this] { flush(); }) {}

    SinkLimits limits() const override {
        return {.messages = batch_size_ > 0 ? batch_size_ : unlimited,
                .bytes = unlimited,
                .requests = unlimited,
                .ordering = Ordering::pipelined};
    }

    void send(const Batch& batch, Completion complete) override {
        if (requests_.empty()) {
            waiting_since_ = Clock::now();
            timer_.start({});
        }
        requests_.push_back({&batch, std::move(complete), {}});
    }

private:
    struct Request {
        const Batch* batch;
        Completion complete;
        std::vector<Outcome> outcomes;
    };

    void flush() {
        try {
            build_lines();
            if (!append_lines(path_, lines_.view())) {
                if (Clock::now() - waiting_since_ < lock_patience) {
                    timer_.start(lock_interval);
                    return;
                }
                fail("file " + in_quotes(path_.native()) + " is locked by another process");
            }
        } catch (const std::exception& failure) {
            fail(failure.what());
        }
        lines_.clear();
        for (const Request& request : std::exchange(requests_, {}))
            request.complete(request.outcomes);
    }

    void fail(const std::string& cause) {
        for (Request& request : requests_)
            request.outcomes = {Outcome::retry(cause)};
    }

    void build_lines() {
        std::vector<std::pair<const Message*, Outcome*>> messages;
        for (Request& request : requests_) {
            request.outcomes.assign(request.batch->messages.size(), Outcome::delivered());
            for (std::size_t i = 0; i < request.outcomes.size(); ++i)
                messages.emplace_back(request.batch->messages[i], &request.outcomes[i]);
        }
        if (requests_.size() > 1)
            std::ranges::sort(messages, {}, [](const auto& pair) { return pair.first->number; });

        lines_.truncate(0);
        bool blocked = false;
        for (const auto& [message, outcome] : messages) {
            if (blocked) {
                *outcome = Outcome::again();
            } else if (!add_line(lines_, message->body.value_or("null"))) {
                *outcome =
                    Outcome::rejected("the event has line breaks and is not JSON, so it cannot be a line");
                blocked = message->hold_if_rejected;
            }
        }
    }

    std::filesystem::path path_;
    std::size_t batch_size_;
    EventLoop::Timer timer_;
    std::vector<Request> requests_;
    Instant waiting_since_;
    Buffer lines_;
};

std::string check_file_sink(std::string_view options) {
    const Options checked = file_options(options);
    const std::filesystem::path path = checked.text("path");
    refuse_data_directory(path);

    std::error_code unknown;
    const auto status = std::filesystem::status(path, unknown);
    if (!path.has_filename() || (exists(status) && !is_regular_file(status)))
        throw Error(sqlstate::invalid_parameter_value, in_quotes(path.native()) + " is not a regular file",
                    "Name a file on disk, which need not exist yet.");
    return checked.public_json();
}

std::unique_ptr<Sink> make_file_sink(const SinkContext& context, std::string_view options) {
    return std::make_unique<FileSink>(context, file_options(options));
}

std::string test_file_sink(std::string_view options, std::string_view /*topic*/) {
    const std::filesystem::path path = file_options(options).text("path");
    const std::string name = in_quotes(path.native());
    refuse_data_directory(path);

    std::error_code unknown;
    if (!exists(symlink_status(path, unknown))) {
        if (faccessat(AT_FDCWD, path.parent_path().c_str(), R_OK | W_OK | X_OK, AT_EACCESS) != 0)
            throw system_failure("create file " + name);
        return "file " + name + " can be created";
    }
    if (faccessat(AT_FDCWD, path.c_str(), R_OK | W_OK, AT_EACCESS) != 0)
        throw system_failure("open file " + name);
    if (!is_regular_file(path, unknown))
        throw test_failure(name + " is not a regular file");
    return "file " + name + " can be written";
}

} // namespace

SinkKind file_sink_kind() {
    return {check_file_sink, make_file_sink, test_file_sink};
}

} // namespace outbox
