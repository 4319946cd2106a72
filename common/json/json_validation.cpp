#include "common/json/json_text.hpp"

#include <array>

#include "common/byte_block.hpp"
#include "common/error.hpp"
#include "common/limits.hpp"

namespace outbox::json {
namespace {

// RFC 8259, with a stack of its own so that no input can exhaust the process's.
class Validator {
public:
    explicit Validator(std::string_view text)
        : start_(text.data()), at_(start_), end_(start_ + text.size()) {}

    void run() {
        do {
            while (enter_container())
                start_element();
        } while (next_element());
        if (at_ != end_)
            fail();
    }

private:
    [[noreturn]] void fail() const {
        throw BadEvent(at_ == end_ ? "text is not valid JSON: it ends too early"
                                   : "text is not valid JSON at byte " + std::to_string(at_ - start_ + 1),
                       "22P02", "A string needs its double quotes; to_json() adds them.");
    }

    char peek() const { return at_ < end_ ? *at_ : '\0'; }

    bool take(char byte) {
        if (peek() != byte)
            return false;
        ++at_;
        return true;
    }

    void expect(std::string_view bytes) {
        for (const char byte : bytes)
            if (!take(byte))
                fail();
    }

    void skip_space() {
        while (take(' ') || take('\n') || take('\t') || take('\r')) {
        }
    }

    // Reads a whole value, or returns true just inside a container that has elements.
    bool enter_container() {
        skip_space();
        const char first = peek();
        if (first != '[' && first != '{') {
            scalar(first);
            return false;
        }
        if (depth_ == closers_.size())
            refuse_depth();
        const char closer = first == '[' ? ']' : '}';
        ++at_;
        skip_space();
        if (take(closer))
            return false;
        closers_[depth_++] = closer;
        return true;
    }

    void start_element() {
        if (closers_[depth_ - 1] == ']')
            return;
        skip_space();
        string();
        skip_space();
        expect(":");
    }

    // After a value: leaves the containers that end here, and returns whether another value follows.
    bool next_element() {
        for (skip_space(); depth_ > 0; skip_space()) {
            if (take(',')) {
                start_element();
                return true;
            }
            if (!take(closers_[--depth_]))
                fail();
        }
        return false;
    }

    void scalar(char first) {
        switch (first) {
        case '"':
            return string();
        case 't':
            return expect("true");
        case 'f':
            return expect("false");
        case 'n':
            return expect("null");
        default:
            return number();
        }
    }

    void string() {
        expect("\"");
        for (;;) {
            at_ = find_byte(at_, end_, needs_escape);
            if (take('"'))
                return;
            expect("\\");
            if (take('u')) {
                for (int i = 0; i < 4; ++i)
                    expect_one_of("0123456789abcdefABCDEF");
            } else {
                expect_one_of("\"\\/bfnrt");
            }
        }
    }

    void expect_one_of(std::string_view bytes) {
        if (bytes.find(peek()) == std::string_view::npos)
            fail();
        ++at_;
    }

    void number() {
        take('-');
        if (!take('0'))
            digits();
        if (take('.'))
            digits();
        if (take('e') || take('E')) {
            if (!take('+'))
                take('-');
            digits();
        }
    }

    void digits() {
        const char* first = at_;
        while (peek() >= '0' && peek() <= '9')
            ++at_;
        if (at_ == first)
            fail();
    }

    const char* start_;
    const char* at_;
    const char* end_;
    std::size_t depth_ = 0;
    std::array<char, limits::nesting_depth> closers_; // only read below depth_
};

} // namespace

void validate(std::string_view text) {
    Validator(text).run();
}

} // namespace outbox::json
