#pragma once

#include "pg/server.hpp"

#include <exception>
#include <type_traits>

#include "pg/user_context.hpp"

// A server error jumps over destructors, and an exception must never unwind server code. So:
//  - C++ that the server calls runs inside entry(), which turns exceptions into server errors;
//  - server code that C++ calls runs inside call(), which turns server errors into exceptions.
// Code inside call() may throw, but holds nothing with a destructor while it calls the server.
namespace outbox::pg {

// Nothing has been rolled back: whoever catches this must abort the transaction or pass it on.
// Its data lasts until the next server error.
class ServerError : public std::exception {
public:
    explicit ServerError(ErrorData* data) : data_(data) {}

    const char* what() const noexcept override { return data_->message != nullptr ? data_->message : ""; }
    ErrorData* data() const { return data_; }

private:
    ErrorData* data_;
};

namespace detail {

class ErrorStacks {
public:
    ErrorStacks() = default;
    ErrorStacks(const ErrorStacks&) = delete;
    ErrorStacks& operator=(const ErrorStacks&) = delete;
    ~ErrorStacks() { restore(); }

    [[noreturn]] void throw_server_error() const;

private:
    void restore() const {
        PG_exception_stack = handler_;
        error_context_stack = callbacks_;
    }

    sigjmp_buf* handler_ = PG_exception_stack;
    ErrorContextCallback* callbacks_ = error_context_stack;
    MemoryContext memory_ = CurrentMemoryContext;
};

// Keeps the exception being handled in static memory, because raising it inside a handler would leak it.
void keep_current_exception() noexcept;
[[noreturn]] void raise_kept_exception();

// Its own frame keeps the body's variables away from sigsetjmp.
template <typename Body>
[[gnu::noinline]] decltype(auto) run(Body& body) {
    return body();
}

} // namespace detail

template <typename Body>
decltype(auto) call(Body&& body) {
    const detail::ErrorStacks stacks;
    sigjmp_buf handler;
    if (sigsetjmp(handler, 0) != 0)
        stacks.throw_server_error();
    PG_exception_stack = &handler;
    return detail::run(body);
}

// The body runs inside call(), so it may call the server directly under the same rule.
template <typename Body>
auto entry(Body&& body) {
    try {
        return call(body);
    } catch (...) {
        detail::keep_current_exception();
    }
    detail::raise_kept_exception();
}

// An object that is destroyed with `context`, so also when an error ends the work it belongs to.
template <typename T, typename... Arguments>
T* make_in(MemoryContext context, Arguments&&... arguments) {
    auto* callback = static_cast<MemoryContextCallback*>(
        call([&] { return MemoryContextAlloc(context, sizeof(MemoryContextCallback)); }));
    auto* object = new T(std::forward<Arguments>(arguments)...);
    callback->func = [](void* owned) { delete static_cast<T*>(owned); };
    callback->arg = object;
    MemoryContextRegisterResetCallback(context, callback);
    return object;
}

} // namespace outbox::pg

// Defines a function for SQL: PG_OUTBOX_FUNCTION(name) { ... PG_RETURN_VOID(); }
#define PG_OUTBOX_FUNCTION(name)                                                                             \
    static Datum name##_body(FunctionCallInfo fcinfo);                                                       \
    extern "C" {                                                                                             \
    PGDLLEXPORT Datum name(PG_FUNCTION_ARGS);                                                                \
    PG_FUNCTION_INFO_V1(name);                                                                               \
    Datum name(PG_FUNCTION_ARGS) {                                                                           \
        return outbox::pg::entry([&] {                                                                       \
            outbox::pg::UserContext::hide_own_callbacks();                                                   \
            return name##_body(fcinfo);                                                                      \
        });                                                                                                  \
    }                                                                                                        \
    }                                                                                                        \
    static Datum name##_body([[maybe_unused]] FunctionCallInfo fcinfo)
