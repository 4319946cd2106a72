#include "pg/values/value_writer.hpp"

#include <algorithm>

#include "common/byte_block.hpp"
#include "common/json/json_text.hpp"
#include "common/limits.hpp"
#include "pg/values/number_writer.hpp"

extern "C" {
#include "utils/jsonb.h"
}

namespace outbox::pg {
namespace {

// A small jsonb is stored unaligned. Reading it in place saves a copy.
uint32 word_at(const char* at) {
    uint32 word = 0;
    std::memcpy(&word, at, sizeof(word));
    return word;
}

// One key or value: its entry, and where its bytes are among those of its container.
struct Child {
    JEntry entry;
    uint32 start;
    uint32 end;
};

// Walks a container's entries in step with their offsets.
class Children {
public:
    explicit Children(const char* entries) : entries_(entries) {}

    Child next() {
        const JEntry entry = word_at(entries_);
        const uint32 start = offset_;
        entries_ += sizeof(JEntry);
        offset_ = JBE_OFFLENFLD(entry) + (JBE_HAS_OFF(entry) ? 0 : start);
        return {entry, start, offset_};
    }

private:
    const char* entries_;
    uint32 offset_ = 0;
};

// Each step takes the place to write at and returns the next, which keeps it in a register. The buffer
// learns of it only when a step needs the buffer itself.
class JsonbWriter {
public:
    JsonbWriter(Buffer& out, std::string_view stored) : out_(out), stored_(stored) {}

    void write() { hand_over(container(take_back(0), stored_.data(), 1)); }

private:
    // Kept free beyond every step, for brackets, separators and literals, which do not check.
    static constexpr std::size_t slack = 4 * block_size;

    void hand_over(const char* at) { out_.advance(static_cast<std::size_t>(at - out_.data()) - out_.size()); }

    char* take_back(std::size_t needed) {
        const std::size_t size = std::max<std::size_t>(needed, 1024);
        char* at = out_.room(size + slack);
        limit_ = at + size;
        return at;
    }

    char* with_room(char* at, std::size_t needed) {
        if (limit_ - at >= static_cast<std::ptrdiff_t>(needed)) [[likely]]
            return at;
        hand_over(at);
        return take_back(needed);
    }

    char* container(char* at, const char* start, int depth) {
        if (depth > limits::nesting_depth) [[unlikely]]
            json::refuse_depth();
        const uint32 header = word_at(start);
        const char* entries = start + sizeof(header);
        const std::size_t count = header & JB_CMASK;
        at = with_room(at, 1);
        if ((header & JB_FOBJECT) != 0)
            at = object(at, entries, count, depth);
        else if ((header & JB_FSCALAR) == 0)
            at = array(at, entries, count, depth);
        else
            at = value(at, entries + sizeof(JEntry), Children(entries).next(), depth);
        return with_room(at, 1);
    }

    // All keys come first, then all values in the same order.
    char* object(char* at, const char* entries, std::size_t count, int depth) {
        const char* data = entries + 2 * count * sizeof(JEntry);
        Children keys(entries);
        Children values(entries);
        for (std::size_t i = 0; i < count; ++i)
            values.next();
        *at++ = '{';
        for (std::size_t i = 0; i < count; ++i) {
            at = string(at, data, keys.next());
            *at++ = ':';
            at = value(at, data, values.next(), depth);
            *at++ = ',';
        }
        return close(at, count, '}');
    }

    char* array(char* at, const char* entries, std::size_t count, int depth) {
        const char* data = entries + count * sizeof(JEntry);
        Children elements(entries);
        *at++ = '[';
        for (std::size_t i = 0; i < count; ++i) {
            at = value(at, data, elements.next(), depth);
            *at++ = ',';
        }
        return close(at, count, ']');
    }

    static char* close(char* at, std::size_t count, char bracket) {
        if (count > 0)
            --at; // the last comma
        *at = bracket;
        return at + 1;
    }

    [[gnu::always_inline]] char* value(char* at, const char* data, Child child, int depth) {
        if (JBE_ISSTRING(child.entry))
            return string(at, data, child);
        if (JBE_ISNUMERIC(child.entry))
            return number(at, data + INTALIGN(child.start), data + child.end);
        if (JBE_ISCONTAINER(child.entry))
            return container(at, data + INTALIGN(child.start), depth + 1);
        const std::string_view literal = JBE_ISNULL(child.entry)        ? "null"
                                         : JBE_ISBOOL_TRUE(child.entry) ? "true"
                                                                        : "false";
        return std::copy(literal.begin(), literal.end(), with_room(at, literal.size()));
    }

    // Copies whole blocks as it checks them. What follows a string in the value makes them safe to load.
    [[gnu::always_inline]] char* string(char* at, const char* data, Child child) {
        const char* text = data + child.start;
        const std::size_t size = child.end - child.start;
        at = with_room(at, size);
        if (static_cast<std::size_t>(stored_.data() + stored_.size() - text) >= size + block_size)
            [[likely]] {
            for (std::size_t done = 0, plain = block_size; plain == block_size; done += block_size) {
                const ByteBlock block = load_block(text + done);
                std::memcpy(at + 1 + done, &block, block_size);
                plain = first_match(needs_escape(block));
                if (done + plain >= size) [[likely]] {
                    at[0] = '"';
                    at[size + 1] = '"';
                    return at + size + 2;
                }
            }
        }
        hand_over(at);
        json::write_string(out_, {text, size});
        return take_back(0);
    }

    char* number(char* at, const char* start, const char* end) {
        start += VARATT_IS_1B(start) ? VARHDRSZ_SHORT : VARHDRSZ;
        hand_over(at);
        write_numeric(out_, {start, static_cast<std::size_t>(end - start)});
        return take_back(0);
    }

    Buffer& out_;
    std::string_view stored_;
    const char* limit_ = nullptr;
};

} // namespace

void write_jsonb(Buffer& out, Datum jsonb) {
    JsonbWriter(out, varlena_bytes(jsonb)).write();
}

} // namespace outbox::pg
