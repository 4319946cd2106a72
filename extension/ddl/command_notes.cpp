#include "extension/ddl/command_notes.hpp"

#include <map>

#include "pg/guard.hpp"

namespace outbox {
namespace {

struct KeptNotes;
std::map<const Node*, const KeptNotes*> by_command;

// Destroyed with the memory that its notes point into, so a command that fails leaves nothing behind.
struct KeptNotes {
    const Node* command;
    CommandNotes notes;

    KeptNotes(const Node* its_command, const CommandNotes& its_notes)
        : command(its_command), notes(its_notes) {}
    KeptNotes(const KeptNotes&) = delete;
    KeptNotes& operator=(const KeptNotes&) = delete;
    ~KeptNotes() {
        if (const auto entry = by_command.find(command); entry != by_command.end() && entry->second == this)
            by_command.erase(entry);
    }
};

} // namespace

void leave_notes(const Node* command, const CommandNotes& notes) {
    by_command.erase(command);
    if (!notes.concerns_extension && notes.follow_ups == NIL)
        return;
    // DROP INDEX CONCURRENTLY commits between its start and its end, and only the portal lasts that long.
    MemoryContext memory = PortalContext != nullptr ? PortalContext : TopTransactionContext;
    MemoryContext outer = MemoryContextSwitchTo(memory);
    CommandNotes copy{.concerns_extension = notes.concerns_extension};
    for (int i = 0; i < list_length(notes.follow_ups); ++i)
        copy.follow_ups =
            lappend(copy.follow_ups, pstrdup(static_cast<const char*>(list_nth(notes.follow_ups, i))));
    if (notes.privilege_gaps != nullptr)
        copy.privilege_gaps = pstrdup(notes.privilege_gaps);
    MemoryContextSwitchTo(outer);
    by_command[command] = pg::make_in<KeptNotes>(memory, command, copy);
}

CommandNotes take_notes(const Node* command) {
    const auto entry = by_command.extract(command);
    return entry ? entry.mapped()->notes : CommandNotes{};
}

} // namespace outbox
