#pragma once

#include <set>

#include "bgworker/relay/courier.hpp"
#include "bgworker/relay/dead_letter_spool.hpp"
#include "bgworker/relay/encoder.hpp"
#include "bgworker/relay/failing_events.hpp"
#include "bgworker/relay/last_bad_event.hpp"
#include "bgworker/relay/relay_status.hpp"
#include "bgworker/relay/truncate_order.hpp"
#include "pg/memory.hpp"

namespace outbox {

inline constexpr const char* held_up_by_standbys = "waiting for the standbys in synchronized_standby_slots";

// Where the relay's loops put events. It filters and formats them, has them sent, applies on_error and
// keeps the stream's status.
class Delivery final : private Courier::Listener {
public:
    // `on_progress` runs after each exchange with the sender, which may be inside decoding.
    Delivery(const StreamConfig& config, RelayStatus status, std::function<void()> on_progress);

    struct Route {
        Origin origin;
        worker::Clock::time_point deadline = worker::Clock::time_point::max();
        bool is_replay = false;
    };
    // Waits for room. Returns the message's number; 0 if the event was settled without one; nothing if
    // the deadline passed first, and the event was not taken.
    std::optional<std::uint64_t> push(const StoredEvent& event, const Route& route);
    bool is_answered(std::uint64_t number) const { return window().is_settled(number); }
    // Whether the forwarded dead letter with this result of push() was refused. Says so once.
    bool take_refusal(std::uint64_t number) { return refused_forwards_.erase(number) > 0; }

    bool needs_rows() const { return encoder_.format().needs_rows(); }

    const Window& window() const { return courier_.window(); }
    void mark(const Checkpoint& checkpoint) { courier_.window().mark(checkpoint); }

    void exchange();
    void wait(worker::Milliseconds timeout);
    bool wait_until(const std::function<bool()>& condition,
                    worker::Clock::time_point deadline = worker::Clock::time_point::max());

    // These four run outside any transaction.
    void start();
    // Also what outbox.diagnose() says of bad events.
    void store_dead_letters();
    void await(const std::function<bool()>& condition);
    void finish();

    const DeadLetterSpool& dead_letters() const { return spool_; }
    bool has_unstored_dead_letters() const { return !spool_.is_empty(); }
    bool has_unstored_causes() const { return last_skipped_.is_due() || last_set_aside_.is_due(); }
    // The end of the last commit of dead letters.
    XLogRecPtr dead_letters_lsn() const { return dead_letters_lsn_; }
    bool has_dead_letters_to_forward = false;

    // For the status.
    const pg::shared::Counters& counters() const { return counters_; }
    pg::shared::RelayState phase = pg::shared::RelayState::starting;
    std::string hold_up;          // what the relay itself is waiting for
    TimestampTz reading_from = 0; // the commit time of what is being read; 0 once all is read

private:
    struct Blockage {
        std::string event_id;
        std::string cause;
    };

    std::optional<std::uint64_t> send(const StoredEvent& stored, const Route& route);
    bool await_turn(Oid outbox, Op op, worker::Clock::time_point deadline);
    bool confirm_description(std::string_view topic, worker::Clock::time_point deadline);
    void hand_over(const StoredEvent& stored, Message& message, const Route& route, bool is_tombstone);
    std::optional<std::uint64_t> refuse(const StoredEvent& event, const Route& route,
                                        const std::string& cause);
    std::uint64_t settle_unsent(const StoredEvent& event, const Route& route);
    OnError on_error_of(Oid outbox, Origin origin) const;
    void set_aside(const StoredEvent& event, Origin origin, std::string_view cause, std::string_view detail);
    void note_skipped(std::string_view id, std::string_view cause);
    void note_bad_event(OnError action, Origin origin, std::uint64_t number, std::uint32_t type_hash,
                        std::string_view cause);
    void log_bad_events(const std::string& action, std::string_view cause);
    void note_answer(const Window::Entry& entry);
    void publish_status();
    void log_trouble(pg::shared::RelayState state, const std::string& trouble);

    void on_delivered(std::uint64_t number, const Window::Entry& entry) override;
    bool on_rejected(const frames::Rejected& rejected, const Window::Entry& entry) override;
    void on_failing(const frames::Failing& failing, const Window::Entry& entry) override;
    void on_described(const frames::Description& description) override;

    const StreamConfig& config_;
    RelayStatus status_;
    std::function<void()> on_progress_;
    Encoder encoder_;
    Courier courier_;
    DeadLetterSpool spool_;
    Buffer scratch_;
    pg::Memory memory_{"pg_outbox event"};
    std::optional<std::string> skip_id_;
    std::map<std::uint64_t, Blockage> blockages_; // by message number
    FailingEvents failing_;
    TruncateOrder truncates_;
    LastBadEvent last_skipped_{config_.slot_name, "skip"};
    LastBadEvent last_set_aside_{config_.slot_name, "dead_letter"};
    // The id that the status has last named, and the last such id whose event then went through after all.
    std::string named_id_;
    std::optional<std::string> passed_id_;
    std::map<std::string, TimestampTz, std::less<>>
        confirmed_at_; // when a topic's description was asked again
    std::set<std::uint64_t> refused_forwards_;
    bool is_exchange_due_ = false;
    XLogRecPtr dead_letters_lsn_ = InvalidXLogRecPtr;
    pg::shared::Counters counters_;
    pg::shared::RelayState logged_state_ = pg::shared::RelayState::starting;
    worker::Clock::time_point next_bad_event_log_;
};

} // namespace outbox
