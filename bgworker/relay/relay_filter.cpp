#include "bgworker/relay/relay_filter.hpp"

#include "bgworker/worker.hpp"

extern "C" {
#include "access/xact.h"
}

namespace outbox {

const Event& RelayFilter::check(const StoredEvent& stored, bool takes_text) {
    const pg::Scratch scratch(memory_);
    checker_.takes_text = takes_text;
    return checker_.check(stored);
}

bool RelayFilter::keeps(const Event& event, const TablePolicy& policy) {
    const pg::Scratch scratch(memory_);
    const auto evaluate = [&] {
        return filters_.try_emplace(&policy, policy.filter.value()).first->second.keeps(event);
    };
    if (IsTransactionState())
        return evaluate();

    // jsonpath may read the catalogs, and a redrive sends outside any transaction.
    bool is_kept = false;
    std::exception_ptr problem;
    worker::transaction([&] {
        try {
            is_kept = evaluate();
        } catch (const BadEvent&) {
            problem = std::current_exception();
        }
    });
    if (problem)
        std::rethrow_exception(problem);
    return is_kept;
}

} // namespace outbox
