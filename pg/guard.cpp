#include "pg/guard.hpp"

#include <array>
#include <new>

#include "common/error.hpp"

extern "C" {
#include "mb/pg_wchar.h"
}

namespace outbox::pg::detail {
namespace {

using Text = std::array<char, 2048>;

struct KeptException {
    ErrorData* server_error;
    int code;
    Text message;
    Text hint;
} kept;

// The text may be UTF-8 or cut short, and the server must only be given its own encoding.
void keep_text(Text& target, const char* text) noexcept {
    strlcpy(target.data(), text, target.size());
    char* rest = target.data();
    for (int left = static_cast<int>(strlen(rest)); left > 0;) {
        int valid = pg_encoding_verifymbstr(GetDatabaseEncoding(), rest, left);
        if (valid < left)
            rest[valid++] = '?';
        rest += valid;
        left -= valid;
    }
}

void keep(int code, const char* message, const char* hint = "") noexcept {
    kept.server_error = nullptr;
    kept.code = code;
    keep_text(kept.message, message);
    keep_text(kept.hint, hint);
}

// Holds the newest error. It outlives the caller's contexts, which unwinding may delete. Two take turns,
// because an error that was raised again still points into its earlier copy for its file and function names.
MemoryContext fresh_error_memory() {
    static MemoryContext memory = nullptr;
    static MemoryContext previous = nullptr;
    std::swap(memory, previous);
    if (memory == nullptr)
        memory = AllocSetContextCreate(TopMemoryContext, "pg_outbox error", ALLOCSET_SMALL_SIZES);
    MemoryContextReset(memory);
    return memory;
}

} // namespace

void ErrorStacks::throw_server_error() const {
    restore();
    MemoryContextSwitchTo(fresh_error_memory());
    ErrorData* data = CopyErrorData();
    FlushErrorState();
    MemoryContextSwitchTo(memory_);
    throw ServerError(data);
}

void keep_current_exception() noexcept {
    try {
        throw;
    } catch (const ServerError& error) {
        kept.server_error = error.data();
    } catch (const Error& error) {
        const char* code = error.code();
        keep(MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4]), error.what(), error.hint().c_str());
    } catch (const std::bad_alloc&) {
        keep(ERRCODE_OUT_OF_MEMORY, "out of memory");
    } catch (const std::exception& error) {
        keep(ERRCODE_INTERNAL_ERROR, error.what());
    } catch (...) {
        keep(ERRCODE_INTERNAL_ERROR, "unknown C++ exception");
    }
}

void raise_kept_exception() {
    if (kept.server_error != nullptr)
        ReThrowError(kept.server_error);
    UserContext::hide_own_callbacks();
    ereport(ERROR, errcode(kept.code), errmsg_internal("%s", kept.message.data()),
            kept.hint[0] != '\0' ? errhint("%s", kept.hint.data()) : 0);
    pg_unreachable();
}

} // namespace outbox::pg::detail
