#include "extension/ddl/follow_ups.hpp"

#include <map>

#include "pg/guard.hpp"

namespace outbox {
namespace {

struct FollowUps;
FollowUps* follow_ups = nullptr;

struct FollowUps {
    std::map<const Node*, List*> by_command;

    FollowUps() = default;
    FollowUps(const FollowUps&) = delete;
    FollowUps& operator=(const FollowUps&) = delete;
    ~FollowUps() { follow_ups = nullptr; }
};

} // namespace

void leave_follow_ups(const Node* command, const List* calls) {
    take_follow_ups(command);
    if (calls == NIL)
        return;
    MemoryContext outer = MemoryContextSwitchTo(TopTransactionContext);
    List* copies = NIL;
    for (int i = 0; i < list_length(calls); ++i)
        copies = lappend(copies, pstrdup(static_cast<const char*>(list_nth(calls, i))));
    MemoryContextSwitchTo(outer);
    if (follow_ups == nullptr)
        follow_ups = pg::make_in<FollowUps>(TopTransactionContext);
    follow_ups->by_command[command] = copies;
}

List* take_follow_ups(const Node* command) {
    if (follow_ups == nullptr)
        return NIL;
    const auto entry = follow_ups->by_command.extract(command);
    return entry ? entry.mapped() : NIL;
}

} // namespace outbox
