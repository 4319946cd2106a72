#pragma once

#include "pg/guard.hpp"

namespace outbox::pg {

// A memory context that lasts as long as its C++ owner.
class Memory {
public:
    // `name` must be a literal. Emptying the context keeps `kept_bytes`, which saves a malloc per use.
    explicit Memory(const char* name, std::size_t kept_bytes = ALLOCSET_SMALL_INITSIZE)
        : context_(call([&] {
              return AllocSetContextCreateInternal(TopMemoryContext, name, ALLOCSET_SMALL_MINSIZE, kept_bytes,
                                                   ALLOCSET_DEFAULT_MAXSIZE);
          })) {}
    Memory(const Memory&) = delete;
    Memory& operator=(const Memory&) = delete;
    ~Memory() { MemoryContextDelete(context_); }

    MemoryContext get() const { return context_; }

private:
    MemoryContext context_;
};

// Makes `memory` the current context until the end of the scope, and then empties it.
class Scratch {
public:
    explicit Scratch(const Memory& memory)
        : scratch_(memory.get()), outer_(MemoryContextSwitchTo(scratch_)) {}
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;
    ~Scratch() {
        MemoryContextSwitchTo(outer_);
        MemoryContextReset(scratch_);
    }

private:
    MemoryContext scratch_;
    MemoryContext outer_;
};

} // namespace outbox::pg
