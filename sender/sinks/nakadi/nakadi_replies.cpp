#include "sender/sinks/nakadi/nakadi_replies.hpp"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "common/spelling.hpp"
#include "sender/sinks/sink_kinds.hpp"

namespace outbox::nakadi {
namespace {

using Json = nlohmann::json;

constexpr std::string_view peer = "Nakadi";

// The member if it is one of `choices`, so that no other words of the broker's get into a cause.
std::string choice(const Json& object, std::string_view name, std::initializer_list<std::string_view> choices,
                   std::string_view fallback = {}) {
    const std::string_view text = text_member(object, name);
    return std::string(std::ranges::find(choices, text) == choices.end() ? fallback : text);
}

Outcome unreadable(const HttpReply& reply) {
    return outage(peer, reply, "the reply is not what Nakadi sends");
}

Outcome request_failure(std::string_view event_type, const HttpReply& reply) {
    if (reply.status == http_status::forbidden)
        return outage(peer, reply, "access to event type " + in_quotes(event_type) + " is denied or blocked");
    if (reply.status == http_status::not_found)
        return outage(peer, reply, "event type " + in_quotes(event_type) + " does not exist");
    return reply.is_success() ? unreadable(reply) : outage(peer, reply);
}

bool is_problem(const HttpReply& reply) {
    if (reply.truncated)
        return reply.body.starts_with('{');
    const Json problem = parse_body(reply);
    return !text_member(problem, "title").empty() && problem.value("status", Json()) == reply.status;
}

Outcome narrow_down(const HttpReply& reply) {
    const Json problem = parse_body(reply);
    const std::string_view detail = text_member(problem, "detail");
    return Outcome::split(reply_summary(peer, reply), excerpt(detail.empty() ? reply.body : detail));
}

// Items match events by position: an eid may be missing, or shared.
std::vector<Outcome> classify_partial(std::size_t count, const HttpReply& reply) {
    const Json items = parse_body(reply);
    if (!items.is_array() || items.size() != count)
        return {unreadable(reply)};
    const Outcome not_stored = outage(peer, reply, "it could not store every event");
    std::vector<Outcome> outcomes;
    for (const Json& item : items)
        outcomes.push_back(text_member(item, "publishing_status") == "submitted" ? Outcome::delivered()
                                                                                 : not_stored);
    return outcomes;
}

std::vector<Outcome> classify_unprocessable(std::size_t count, const HttpReply& reply) {
    if (reply.truncated && reply.body.starts_with('['))
        return {narrow_down(reply)};
    const Json items = parse_body(reply);
    if (!items.is_array())
        return {outage(peer, reply, "it refuses the request itself, whatever its events")};
    if (items.size() != count)
        return {unreadable(reply)};

    std::vector<Outcome> outcomes;
    for (std::size_t i = 0; i < count; ++i) {
        const std::string step = choice(items[i], "step", {"validating", "partitioning", "enriching"});
        if (step.empty() || text_member(items[i], "publishing_status") != "failed")
            continue;
        outcomes.resize(count, Outcome::again());
        outcomes[i] = Outcome::rejected("Nakadi rejected the event while " + step + " it",
                                        excerpt(text_member(items[i], "detail")));
    }
    if (outcomes.empty())
        return {outage(peer, reply, "it stored nothing, but blames no event")};
    return outcomes;
}

} // namespace

std::vector<Outcome> classify(std::string_view event_type, std::size_t count, const HttpReply& reply) {
    switch (reply.status) {
    case http_status::ok:
        // A login page or a catch-all route also says 200, and has stored nothing.
        return {reply.body.find_first_not_of(" \t\r\n") == std::string::npos ? Outcome::delivered()
                                                                             : unreadable(reply)};
    case http_status::multi_status:
        return classify_partial(count, reply);
    case http_status::unprocessable:
        return classify_unprocessable(count, reply);
    case http_status::bad_request:
        // A gateway says 400 too, for an expired client certificate for one, but not as a JSON problem.
        return {is_problem(reply) ? narrow_down(reply) : unreadable(reply)};
    case http_status::content_too_large:
        return {narrow_down(reply)};
    default:
        return {request_failure(event_type, reply)};
    }
}

std::optional<EventType> read_event_type(const HttpReply& reply) {
    const Json body = parse_body(reply);
    EventType type{choice(body, "category", {"data", "business", "undefined"}),
                   choice(body, "cleanup_policy", {"compact", "compact_and_delete"}, "delete"),
                   choice(body, "partition_strategy", {"hash", "user_defined"}, "random")};
    if (reply.status != http_status::ok || type.category.empty())
        return std::nullopt;
    return type;
}

std::optional<std::size_t> read_partition_count(const HttpReply& reply) {
    const Json partitions = parse_body(reply);
    if (reply.status != http_status::ok || !partitions.is_array() || partitions.empty())
        return std::nullopt;
    return partitions.size();
}

TopicDescription description(const EventType& type) {
    const Json properties = {{"category", type.category},
                             {"cleanup_policy", type.cleanup_policy},
                             {"partition_strategy", type.partition_strategy},
                             {"partitions", type.partitions}};
    return {.properties = properties.dump(), .failure = {}};
}

TopicDescription failed_description(std::string_view event_type, const HttpReply& reply) {
    const Outcome failure = request_failure(event_type, reply);
    return {
        .failure = failure.cause, .retry_after = failure.after, .may_be_specific = failure.may_be_specific};
}

std::string judge_test(std::string_view event_type, const HttpReply& reply) {
    if (!event_type.empty()) {
        if (!read_event_type(reply))
            throw test_failure(failed_description(event_type, reply).failure);
        return "Nakadi answered, and has event type " + in_quotes(event_type);
    }
    if (!reply.is_success())
        throw test_failure(outage(peer, reply).cause);
    if (!(reply.truncated ? reply.body.starts_with('[') : parse_body(reply).is_array()))
        throw test_failure(outage(peer, reply, "the reply is not what Nakadi sends").cause);
    return "Nakadi answered, and listed its event types";
}

} // namespace outbox::nakadi
