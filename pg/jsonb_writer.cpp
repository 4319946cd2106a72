#include "pg/value_writer.hpp"

#include "common/byte_block.hpp"
#include "common/json_text.hpp"
#include "common/limits.hpp"
#include "pg/number_writer.hpp"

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

class JsonbWriter {
public:
    JsonbWriter(Buffer& out, const char* end) : out_(out), end_(end) {}

    void container(const char* at, int depth) {
        if (depth > limits::nesting_depth) [[unlikely]]
            json::refuse_depth();
        const uint32 header = word_at(at);
        const char* entries = at + sizeof(header);
        const std::size_t count = header & JB_CMASK;
        if ((header & JB_FOBJECT) != 0)
            object(entries, count, depth);
        else if ((header & JB_FSCALAR) == 0)
            array(entries, count, depth);
        else
            value(entries + sizeof(JEntry), Children(entries).next(), depth);
    }

private:
    // All keys come first, then all values in the same order.
    void object(const char* entries, std::size_t count, int depth) {
        const char* data = entries + 2 * count * sizeof(JEntry);
        Children keys(entries);
        Children values(entries);
        for (std::size_t i = 0; i < count; ++i)
            values.next();
        out_.append('{');
        for (std::size_t i = 0; i < count; ++i) {
            if (i > 0)
                out_.append(',');
            string(data, keys.next());
            out_.append(':');
            value(data, values.next(), depth);
        }
        out_.append('}');
    }

    void array(const char* entries, std::size_t count, int depth) {
        const char* data = entries + count * sizeof(JEntry);
        Children elements(entries);
        out_.append('[');
        for (std::size_t i = 0; i < count; ++i) {
            if (i > 0)
                out_.append(',');
            value(data, elements.next(), depth);
        }
        out_.append(']');
    }

    [[gnu::always_inline]] void value(const char* data, Child child, int depth) {
        if (JBE_ISSTRING(child.entry))
            string(data, child);
        else if (JBE_ISNUMERIC(child.entry))
            number(data + INTALIGN(child.start), data + child.end);
        else if (JBE_ISCONTAINER(child.entry))
            container(data + INTALIGN(child.start), depth + 1);
        else if (JBE_ISNULL(child.entry))
            out_.append("null");
        else
            out_.append(JBE_ISBOOL_TRUE(child.entry) ? "true" : "false");
    }

    // Most strings fit in one block, and whatever follows them in the value makes it safe to load.
    [[gnu::always_inline]] void string(const char* data, Child child) {
        const char* text = data + child.start;
        const std::size_t size = child.end - child.start;
        if (size <= block_size && static_cast<std::size_t>(end_ - text) >= block_size) {
            const ByteBlock block = load_block(text);
            if (first_match(needs_escape(block)) >= size) [[likely]] {
                char* target = out_.room(block_size + 2);
                target[0] = '"';
                std::memcpy(target + 1, &block, block_size);
                target[size + 1] = '"';
                out_.advance(size + 2);
                return;
            }
        }
        json::write_string(out_, {text, size});
    }

    void number(const char* start, const char* end) {
        start += VARATT_IS_1B(start) ? VARHDRSZ_SHORT : VARHDRSZ;
        write_numeric(out_, {start, static_cast<std::size_t>(end - start)});
    }

    Buffer& out_;
    const char* end_;
};

} // namespace

void write_jsonb(Buffer& out, Datum jsonb) {
    const std::string_view stored = varlena_bytes(jsonb);
    JsonbWriter(out, stored.data() + stored.size()).container(stored.data(), 1);
}

} // namespace outbox::pg
