#include "pg/shared_state.hpp"

#include <algorithm>
#include <csignal>

#include "pg/guard.hpp"

extern "C" {
#include "mb/pg_wchar.h"
#include "replication/slot.h"
#include "storage/ipc.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "utils/timestamp.h"
}

namespace outbox::pg::shared {
namespace {

constexpr const char* name = "pg_outbox";

State* state = nullptr;
LWLock* lock = nullptr;
shmem_request_hook_type next_request_hook = nullptr;
shmem_startup_hook_type next_startup_hook = nullptr;

// With room for those that find no worker or slot, so that their status can say so.
constexpr std::size_t spare_entries = 64;

std::size_t database_capacity() {
    return max_worker_processes + spare_entries;
}

std::size_t stream_capacity() {
    return max_replication_slots + spare_entries;
}

std::size_t total_size() {
    return MAXALIGN(sizeof(State)) + MAXALIGN(database_capacity() * sizeof(Database)) +
           MAXALIGN(stream_capacity() * sizeof(Stream));
}

template <typename T>
std::span<T> construct(char*& memory, std::size_t count) {
    T* first = reinterpret_cast<T*>(memory);
    std::uninitialized_value_construct_n(first, count);
    memory += MAXALIGN(count * sizeof(T));
    return {first, count};
}

void request_memory() {
    if (next_request_hook != nullptr)
        next_request_hook();
    RequestAddinShmemSpace(total_size());
    RequestNamedLWLockTranche(name, 1);
}

void attach_memory() {
    if (next_startup_hook != nullptr)
        next_startup_hook();
    LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
    bool found = false;
    char* memory = static_cast<char*>(ShmemInitStruct(name, total_size(), &found));
    state = reinterpret_cast<State*>(memory);
    if (!found) {
        construct<State>(memory, 1);
        state->databases = construct<Database>(memory, database_capacity());
        state->streams = construct<Stream>(memory, stream_capacity());
    }
    lock = &GetNamedLWLockTranche(name)->lock;
    LWLockRelease(AddinShmemInitLock);
}

template <typename T, typename Test>
T* find(std::span<T> entries, Test test) {
    const auto found = std::find_if(entries.begin(), entries.end(), test);
    return found != entries.end() ? &*found : nullptr;
}

} // namespace

template <std::size_t capacity>
void Text<capacity>::assign(std::string_view text) {
    const int size = text.size() < capacity
                         ? static_cast<int>(text.size())
                         : pg_mbcliplen(text.data(), static_cast<int>(text.size()), capacity - 1);
    text.copy(bytes_.data(), size);
    bytes_[size] = '\0';
}
template class Text<NAMEDATALEN>;
template class Text<256>;
template class Text<1024>;

void Process::wake() const {
    if (latch != nullptr)
        SetLatch(latch);
}

void Process::terminate() const {
    if (pid != 0)
        kill(pid, SIGTERM);
}

Database* State::find_database(Oid oid) const {
    return find(databases, [&](const Database& database) { return database.oid == oid; });
}

Database* State::find_or_add_database(Oid oid) const {
    if (Database* known = find_database(oid))
        return known;
    Database* added = find_database(InvalidOid);
    if (added != nullptr)
        *added = {.oid = oid, .scheduler = {}, .awaited_since = GetCurrentTimestamp()};
    return added;
}

Stream* State::find_stream(std::string_view slot_name, Oid database) const {
    return find(streams, [&](const Stream& stream) {
        return stream.database == database && stream.activity.slot_name.view() == slot_name;
    });
}

Stream* State::add_stream(std::string_view slot_name) {
    Stream* added = find(streams, [](const Stream& stream) { return stream.database == InvalidOid; });
    if (added == nullptr)
        return nullptr;
    added->database = MyDatabaseId;
    added->activity.slot_name.assign(slot_name);
    streams_ever_used = std::max<std::size_t>(streams_ever_used, added - streams.data() + 1);
    return added;
}

void State::remove_stream(Stream& stream) {
    stream.database = InvalidOid;
    stream.activity = {};
}

void request() {
    next_request_hook = std::exchange(shmem_request_hook, request_memory);
    next_startup_hook = std::exchange(shmem_startup_hook, attach_memory);
}

bool is_available() {
    return state != nullptr;
}

Locked::Locked() {
    call([] { LWLockAcquire(lock, LW_EXCLUSIVE); });
}

Locked::~Locked() {
    LWLockRelease(lock);
}

State* Locked::operator->() const {
    return state;
}

void wake_scheduler() {
    const Locked shared;
    Database* database = shared->find_or_add_database(MyDatabaseId);
    if (database != nullptr) {
        database->wanted = true;
        database->changed = true;
        database->requested = true;
        if (database->awaited_since == 0)
            database->awaited_since = GetCurrentTimestamp();
    } else {
        shared->must_probe = true;
    }
    (database != nullptr && database->scheduler.pid != 0 ? database->scheduler : shared->launcher).wake();
}

void wake_relays(XLogRecPtr unflushed_commit) {
    for (Stream& stream : state->streams.first(state->streams_ever_used)) {
        if (stream.database != MyDatabaseId)
            continue;
        XLogRecPtr known = stream.unflushed_commit;
        while (known < unflushed_commit &&
               !stream.unflushed_commit.compare_exchange_weak(known, unflushed_commit)) {
        }
        if (stream.sleeping_relay != nullptr)
            if (Latch* latch = stream.sleeping_relay.exchange(nullptr))
                SetLatch(latch);
    }
}

} // namespace outbox::pg::shared
