#pragma once

#include "pg/server.hpp"

// What the extension tells a user has the CONTEXT of that user's own functions, and not of the extension's.
// When a DO block calls outbox.capture(), which fails five PL/pgSQL functions deep, the error shows only the
// DO block.
namespace outbox::pg {

// Marks where the user's code ends and the extension's SQL begins. That SQL runs DDL, whose event triggers
// come here again, so the outermost mark counts.
class UserContext {
public:
    UserContext() {
        if (outermost_ == nullptr)
            outermost_ = this;
    }
    UserContext(const UserContext&) = delete;
    UserContext& operator=(const UserContext&) = delete;
    ~UserContext() {
        if (outermost_ == this)
            outermost_ = nullptr;
    }

    // The error_context_stack to report with. `unmarked` where there is no mark.
    static ErrorContextCallback* callbacks(ErrorContextCallback* unmarked) {
        return outermost_ != nullptr ? outermost_->callbacks_ : unmarked;
    }

    // Every C function for SQL starts with this, so that under a mark all that it reports has the user's
    // context, also an error of the server's such as a lock timeout. pg::entry() puts the callbacks back.
    static void hide_own_callbacks() { error_context_stack = callbacks(error_context_stack); }

private:
    static inline const UserContext* outermost_ = nullptr;
    ErrorContextCallback* callbacks_ = error_context_stack;
};

} // namespace outbox::pg
