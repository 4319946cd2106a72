#include "extension/change_log.hpp"

#include "pg/guard.hpp"

extern "C" {
#include "utils/resowner.h"
}

namespace outbox {
namespace {

constexpr std::size_t bytes_in_memory = std::size_t{256} * 1024;

std::vector<ChangeLog*> open_logs;

} // namespace

ChangeLog::ChangeLog() {
    static bool registered = false;
    if (!registered)
        pg::call([] { RegisterSubXactCallback(after_subtransaction, nullptr); });
    registered = true;
    open_logs.push_back(this);
}

ChangeLog::~ChangeLog() {
    std::erase(open_logs, this);
}

void ChangeLog::mark() {
    const SubTransactionId id = GetCurrentSubTransactionId();
    if (marks_.empty() || marks_.back().id != id)
        marks_.push_back({id, untaken_, size()});
}

void ChangeLog::append(std::string_view record, bool skip_repeat) {
    if (skip_repeat && record.size() == last_length_ && recent_.view().ends_with(record))
        return;
    mark();
    if (recent_.size() >= bytes_in_memory)
        spill();
    const auto length = static_cast<Length>(record.size());
    recent_.append({reinterpret_cast<const char*>(&length), sizeof(length)});
    recent_.append(record);
    last_length_ = length;
}

void ChangeLog::spill() {
    if (file_ == nullptr) {
        // The file must outlive the statement and its subtransaction.
        MemoryContext memory = MemoryContextSwitchTo(TopTransactionContext);
        ResourceOwner owner = std::exchange(CurrentResourceOwner, TopTransactionResourceOwner);
        file_ = BufFileCreateTemp(false);
        CurrentResourceOwner = owner;
        MemoryContextSwitchTo(memory);
    }
    seek(spilled_);
    BufFileWrite(file_, recent_.data(), recent_.size());
    spilled_ += recent_.size();
    recent_.clear();
}

void ChangeLog::seek(std::uint64_t position) {
    if (BufFileSeek(file_, 0, static_cast<off_t>(position), SEEK_SET) != 0)
        elog(ERROR, "could not seek in the temporary file of captured changes");
}

ChangeLog::Range ChangeLog::take() {
    mark();
    last_length_ = 0;
    return {std::exchange(untaken_, size()), size()};
}

void ChangeLog::copy(void* to, std::uint64_t position, std::size_t length) {
    if (position >= spilled_) {
        memcpy(to, recent_.data() + (position - spilled_), length);
        return;
    }
    seek(position);
    if (BufFileRead(file_, to, length) != length)
        elog(ERROR, "could not read the temporary file of captured changes");
}

char* ChangeLog::read(std::uint64_t& position) {
    Length length = 0;
    copy(&length, position, sizeof(length));
    auto* record = static_cast<char*>(palloc(length));
    copy(record, position + sizeof(length), length);
    position += sizeof(length) + length;
    return record;
}

void ChangeLog::shrink(std::uint64_t size) noexcept {
    spilled_ = std::min(spilled_, size);
    recent_.truncate(size - spilled_);
    last_length_ = 0;
}

void ChangeLog::forget_all() {
    mark();
    shrink(marks_.back().size);
    untaken_ = size();
}

void ChangeLog::after_subtransaction(SubXactEvent event, SubTransactionId id, SubTransactionId parent,
                                     void* /*argument*/) {
    for (ChangeLog* log : open_logs) {
        if (event == SUBXACT_EVENT_COMMIT_SUB)
            log->commit_subtransaction(id, parent);
        if (event == SUBXACT_EVENT_ABORT_SUB)
            log->abort_subtransaction(id);
    }
}

void ChangeLog::commit_subtransaction(SubTransactionId id, SubTransactionId parent) noexcept {
    if (marks_.empty() || marks_.back().id != id)
        return;
    if (marks_.size() > 1 && marks_[marks_.size() - 2].id == parent)
        marks_.pop_back();
    else
        marks_.back().id = parent;
}

void ChangeLog::abort_subtransaction(SubTransactionId id) noexcept {
    if (marks_.empty() || marks_.back().id != id)
        return;
    shrink(marks_.back().size);
    untaken_ = marks_.back().untaken;
    marks_.pop_back();
}

void ChangeLog::close_all() {
    for (ChangeLog* log : open_logs)
        if (log->file_ != nullptr)
            BufFileClose(std::exchange(log->file_, nullptr));
}

} // namespace outbox
